/* CUDA tensors that pass through a small slot in windows, or stay in the daemon's memory. */
#include <stdlib.h>

#include "common/util/size.h"
#include "tests/integration/cuda/trainer.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/job.h"

enum { COUNT = 3 };

static ckptd *handle;
static ckptd_tensor state[COUNT];
static bool interrupting;

static void set_up(void)
{
    trainer_init();
    failpoints_begin();
    setenv("CKPTD_MEMORY", "12M", 1);
    state[0] = trainer_tensor("a", 1, cuda_sim_stream(1), 13 * MIB + 5);
    state[1] = trainer_tensor("b", 2, NULL, 1000);
    state[2] = trainer_tensor("c", 2, cuda_sim_stream(2), 9 * MIB + 1);
}

static void tear_down(void)
{
    cuda_sim_hold(false);
    ckptd_close(handle, NULL);
    failpoints_end();
}

TestSuite(windows, .init = set_up, .fini = tear_down, .timeout = TEST_LIMIT_S);

static void train(unsigned step)
{
    for (unsigned i = 0; i < COUNT; i++) {
        trainer_launch(&state[i], 10 * step + i);
    }
}

static ckptd_code save(unsigned step, const ckptd_save_options *options)
{
    train(step);
    return ckptd_save(handle, step, state, COUNT, options, NULL, &fixture_error);
}

static void expect_restored(unsigned step)
{
    int64_t restored = -1;
    train(step + 100);
    MUST(ckptd_restore(handle, state, COUNT, NULL, &restored, &fixture_error));
    cr_assert_eq(restored, step);
    for (unsigned i = 0; i < COUNT; i++) {
        cr_assert(trainer_holds(&state[i], 10 * step + i), "tensor %u differs", i);
    }
}

static void close_and_expect(const char *steps)
{
    ckptd *closing = handle;
    handle = NULL;
    job_close(closing);
    job_expect_steps("run", steps);
    trainer_assert_released();
}

Test(windows, they_hold_the_values_at_the_call_and_use_pinned_copies)
{
    handle = job_open("run", NULL);
    for (unsigned step = 1; step <= 2; step++) {
        MUST(save(step, NULL));
        expect_restored(step);
    }
    cr_assert_eq(job_stats(handle).saves_windowed, 2);
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
    close_and_expect("1 2");
    trainer_assert_thread_untouched();
}

Test(windows, a_daemon_killed_in_the_middle_has_them_copied_again)
{
    handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_DIE_WRITING, 0);
    MUST(save(1, NULL));
    cr_assert_not(failpoint_is_set(FAILPOINT_DIE_WRITING));
    expect_restored(1);
    close_and_expect("1");
}

Test(windows, a_failed_copy_in_the_middle_gives_the_save_up)
{
    handle = job_open("run", NULL);
    cuda_sim_fail("cudaMemcpyAsync", 3, 1, SIM_NO_MEMORY);
    MUST_FAIL(save(1, NULL), CKPTD_ERR_CUDA, "step 1 is given up");
    MUST(save(2, NULL));
    expect_restored(2);
    close_and_expect("2");
}

static int interrupt_once_copying(void *user)
{
    (void)user;
    return interrupting && cuda_sim_count(CUDA_SIM_QUEUED_COPIES) > 0;
}

Test(windows, a_copy_that_outlasts_an_interrupted_call_spoils_no_later_save)
{
    ckptd_options options = job_options();
    options.hooks.interrupted = interrupt_once_copying;
    handle = job_open("run", &options);
    cuda_sim_hold(true);
    interrupting = true;
    MUST_FAIL(save(1, NULL), CKPTD_ERR_INTERRUPTED, "the device to copy a window");
    interrupting = false;
    cuda_sim_hold(false);
    MUST(save(2, NULL));
    expect_restored(2);
    close_and_expect("2");
}

Test(windows, a_fence_after_an_interrupted_call_waits_for_its_copy)
{
    ckptd_options options = job_options();
    options.hooks.interrupted = interrupt_once_copying;
    handle = job_open("run", &options);
    cuda_sim_hold(true);
    interrupting = true;
    MUST_FAIL(save(1, NULL), CKPTD_ERR_INTERRUPTED, "step 1 is given up");
    MUST_FAIL(ckptd_fence(handle, &fixture_error), CKPTD_ERR_INTERRUPTED, "interrupted");
    interrupting = false;
    cuda_sim_hold(false);
    MUST(ckptd_fence(handle, &fixture_error));
    ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 0);
}

Test(windows, with_room_saves_in_memory_are_superseded_and_the_last_is_written_for_a_restore)
{
    setenv("CKPTD_MEMORY", "100M", 1);
    handle = job_open("run", NULL);
    const ckptd_save_options options = {.struct_size = sizeof options, .memory_only = 1};
    for (unsigned step = 1; step <= 4; step++) {
        MUST(save(step, &options));
    }
    expect_restored(4);
    const ckptd_stats stats = job_stats(handle);
    cr_assert(stats.saves_superseded == 3 && stats.restored_from_memory_bytes == 0);
    close_and_expect("4");
}

/* Deferred CUDA tensors, and what a stuck device does to every wait. */
#include <stdlib.h>

#include "client/lib/cuda/paced_copy.h"
#include "common/util/size.h"
#include "tests/integration/cuda/trainer.h"
#include "tests/support/c/job.h"

enum { COUNT = 4, SMALL = 10000, SHORT_MS = 250 };
#define WIDE_BYTES (2 * CUDA_PIECE_BYTES + SMALL)

static ckptd *handle;
static ckptd_tensor state[COUNT];
static bool interrupting;

/* All but the last are deferred. */
static void set_up(void)
{
    trainer_init();
    fixture_begin();
    state[0] = trainer_tensor("a", 1, cuda_sim_stream(1), SMALL);
    state[1] = trainer_tensor("b", 2, NULL, SMALL + 1);
    state[2] = trainer_tensor("c", 1, NULL, 8);
    state[3] = trainer_tensor("buffer", 1, state[0].stream, SMALL);
    for (unsigned i = 0; i + 1 < COUNT; i++) {
        state[i].flags = CKPTD_DEFERRED;
    }
}

static void tear_down(void)
{
    cuda_sim_hold(false);
    interrupting = false;
    ckptd_close(handle, NULL);
    fixture_end();
}

TestSuite(overlap, .init = set_up, .fini = tear_down, .timeout = TEST_LIMIT_S);

static int is_interrupting(void *user)
{
    (void)user;
    return interrupting;
}

static void open_run(uint64_t timeout_ms)
{
    ckptd_options options = job_options();
    options.hooks.interrupted = is_interrupting;
    options.timeout_ms = timeout_ms;
    handle = job_open("run", &options);
}

static void train(unsigned step)
{
    for (unsigned i = 0; i < COUNT; i++) {
        trainer_launch(&state[i], 10 * step + i);
    }
}

static ckptd_code save(unsigned step, size_t count)
{
    return ckptd_save(handle, step, state, count, NULL, NULL, &fixture_error);
}

static ckptd_code fence(void)
{
    return ckptd_fence(handle, &fixture_error);
}

static ckptd_code wait_for_all(void)
{
    return ckptd_wait(handle, CKPTD_ALL_SAVES, &fixture_error);
}

/* How many of the first `count` tensors the latest checkpoint holds with the step's values. */
static unsigned count_saved(unsigned step, unsigned count)
{
    unsigned right = 0;
    for (unsigned i = 0; i < count; i++) {
        ckptd_tensor copy = state[i];
        copy.memory = CKPTD_HOST;
        copy.data = trainer_slot(copy.size_bytes);
        MUST(ckptd_restore(handle, &copy, 1, NULL, NULL, &fixture_error));
        right += pattern_matches(copy.data, copy.size_bytes, 10 * step + i);
    }
    return right;
}

static void close_and_expect(const char *steps)
{
    ckptd *closing = handle;
    handle = NULL;
    job_close(closing);
    job_expect_steps("run", steps);
    trainer_assert_released();
    trainer_assert_thread_untouched();
}

static void await_queued_copy(void)
{
    EVENTUALLY(cuda_sim_count(CUDA_SIM_QUEUED_COPIES) > 0);
}

/* The forward pass writes the buffer before the fence, and the optimizer all the rest after it. */
static unsigned save_between_steps(unsigned step)
{
    cuda_sim_hold(true);
    train(step);
    MUST(save(step, COUNT));
    trainer_launch(&state[3], 200);
    cuda_sim_hold(false);
    MUST(fence());
    train(step + 10);
    for (unsigned i = 0; i < COUNT; i++) {
        cuda_sim_sync(state[i].device, state[i].stream);
    }
    return count_saved(step, COUNT);
}

Test(overlap, a_save_holds_the_values_at_the_call)
{
    open_run(0);
    for (unsigned step = 1; step <= 3; step++) {
        cr_assert_eq(save_between_steps(step), COUNT);
    }
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 0x6);
    close_and_expect("1 2 3");
}

Test(overlap, it_is_wrong_without_the_side_streams_wait)
{
    open_run(0);
    cuda_sim_drop_waits(CUDA_SIM_SIDE_WAITS);
    cr_assert_eq(save_between_steps(1), 0);
}

Test(overlap, the_trainers_stream_waits_only_for_what_is_not_deferred)
{
    open_run(0);
    cuda_sim_hold(true);
    train(1);
    MUST(save(1, COUNT));
    trainer_launch(&state[3], 200);
    cuda_sim_sync(1, state[0].stream);
    cuda_sim_hold(true); /* which lets the library's thread see that the buffer has landed */
    EVENTUALLY(cuda_sim_count(CUDA_SIM_QUEUED_COPIES) == 3);
    for (unsigned i = 0; i < COUNT; i++) {
        cuda_sim_sync(state[i].device, state[i].stream);
    }
    ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 3);
    cuda_sim_hold(false);
    cr_assert_eq(count_saved(1, COUNT), COUNT);
}

static void save_wide(uint32_t flags, bool filled)
{
    state[0] = trainer_tensor("wide", 1, NULL, WIDE_BYTES);
    state[0].flags = flags;
    open_run(0);
    cuda_sim_hold(true);
    if (filled) {
        trainer_launch(&state[0], 10);
    }
    MUST(save(1, 1));
}

/* The bytes that a loss.item() waits for, as soon as there are any. */
static uint64_t next_item(void)
{
    await_queued_copy();
    return cuda_sim_item(1, cuda_sim_stream(1));
}

Test(overlap, a_small_copy_of_the_trainers_waits_for_one_piece)
{
    save_wide(CKPTD_DEFERRED, true);
    cr_assert_eq(next_item(), CUDA_PIECE_BYTES);
    cr_assert_eq(next_item(), CUDA_PIECE_BYTES);
    cr_assert_eq(next_item(), SMALL);
    cr_assert_eq(ckptd_save_state(handle, 1), CKPTD_ACCEPTED);
    cr_assert_eq(count_saved(1, 1), 1);
}

Test(overlap, without_pacing_it_waits_for_the_whole_state)
{
    save_wide(0, false);
    cr_assert_eq(next_item(), WIDE_BYTES);
}

Test(overlap, a_fence_has_the_rest_copied_at_once)
{
    save_wide(CKPTD_DEFERRED, false);
    await_queued_copy();
    interrupting = true;
    MUST_FAIL(fence(), CKPTD_ERR_INTERRUPTED, "interrupted");
    interrupting = false;
    cr_assert_eq(next_item(), CUDA_PIECE_BYTES);
    cr_assert_eq(next_item(), WIDE_BYTES - CUDA_PIECE_BYTES);
    close_and_expect("1");
}

Test(overlap, abandoning_waits_for_the_piece_under_way_and_queues_no_other)
{
    save_wide(CKPTD_DEFERRED, false);
    await_queued_copy();
    interrupting = true;
    MUST_FAIL(ckptd_abandon(handle, "it was changed", &fixture_error), CKPTD_ERR_INTERRUPTED,
              "interrupted");
    interrupting = false;
    cuda_sim_hold(false);
    MUST(ckptd_abandon(handle, "again", &fixture_error));
    ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 0);
    ASSERT_COUNT(CUDA_SIM_PINNED_COPIES, 1);
    MUST_FAIL(wait_for_all(), CKPTD_ERR_INVALID, "saving step 1: it was changed");
    close_and_expect("");
}

Test(overlap, a_kernel_fault_fails_that_save_and_commits_nothing)
{
    open_run(0);
    cr_assert_eq(save_between_steps(1), COUNT);
    cuda_sim_launch_fault(2, NULL);
    MUST(save(2, COUNT));
    MUST(fence());
    MUST_FAIL(wait_for_all(), CKPTD_ERR_CUDA, "saving step 2: copying from CUDA device 2");
    cr_assert_eq(count_saved(1, COUNT), COUNT);
}

/* An event that was never recorded counts as complete, so waiting for it would leave copies. */
Test(overlap, a_piece_that_cannot_be_queued_or_marked_leaves_no_copy_running)
{
    static const struct {
        const char *call;
        unsigned skip;
        const char *words;
    } cases[] = {{"cudaMemcpyAsync", 1, "tensor 'c': cudaMemcpyAsync"},
                 {"cudaEventRecord", 3, "device 1: cudaEventRecord"}};
    open_run(0);
    for (unsigned i = 0; i < COUNT_OF(cases); i++) {
        cuda_sim_fail(cases[i].call, cases[i].skip, 1, SIM_NO_MEMORY);
        MUST(save(i, COUNT - 1));
        MUST(fence());
        ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 0);
        MUST_FAIL(wait_for_all(), CKPTD_ERR_CUDA, cases[i].words);
    }
    cr_assert_eq(save_between_steps(3), COUNT);
    close_and_expect("3");
}

Test(overlap, a_stuck_device_ends_each_wait_and_only_a_fence_that_succeeds_hands_over)
{
    open_run(SHORT_MS);
    cuda_sim_hold(true);
    train(1);
    MUST(save(1, COUNT));
    MUST_FAIL(fence(), CKPTD_ERR_TIMEOUT, "the device has not finished copying step 1");
    cr_assert_geq(job_stats(handle).last_stall_ns, (SHORT_MS - 1) * NS_PER_MS);
    interrupting = true;
    MUST_FAIL(save(2, COUNT), CKPTD_ERR_INTERRUPTED, "step 2 was not saved");
    MUST_FAIL(wait_for_all(), CKPTD_ERR_INTERRUPTED, "interrupted");
    ckptd_flush(handle);
    MUST_HOLD(fixture_warnings, "interrupted");
    interrupting = false;
    cuda_sim_hold(false);
    EVENTUALLY(cuda_sim_count(CUDA_SIM_PINNED_COPIES) == COUNT &&
               cuda_sim_count(CUDA_SIM_QUEUED_COPIES) == 0);
    while (ckptd_abandon(handle, "too long", NULL) == CKPTD_ERR_TIMEOUT) {
    }
    MUST_FAIL(wait_for_all(), CKPTD_ERR_INVALID, "saving step 1: too long");
    close_and_expect("");
}

Test(overlap, a_stuck_device_is_blamed_even_if_an_earlier_save_lies_with_the_daemon)
{
    open_run(SHORT_MS);
    while (ckptd_prepare(handle, state, COUNT, 0, NULL) == CKPTD_ERR_TIMEOUT) {
    }
    ckptd_save_options options = CKPTD_SAVE_OPTIONS_INIT;
    options.memory_only = 1;
    while (ckptd_save(handle, 1, state, COUNT, &options, NULL, NULL) == CKPTD_ERR_TIMEOUT) {
    }
    while (fence() == CKPTD_ERR_TIMEOUT) {
    }
    cuda_sim_hold(true);
    while (save(2, COUNT) == CKPTD_ERR_TIMEOUT) {
    }
    MUST_FAIL(fence(), CKPTD_ERR_TIMEOUT, "the device has not finished copying step 2");
}

Test(overlap, a_copy_that_cannot_be_queued_behind_a_stuck_one_does_not_hang_the_save)
{
    for (unsigned i = 0; i < COUNT; i++) {
        state[i].flags = 0;
    }
    open_run(SHORT_MS);
    while (ckptd_prepare(handle, state, COUNT, 0, NULL) == CKPTD_ERR_TIMEOUT) {
    }
    cuda_sim_hold(true);
    cuda_sim_fail("cudaMemcpyAsync", 1, 1, SIM_NO_MEMORY);
    MUST_FAIL(save(1, COUNT), CKPTD_ERR_TIMEOUT, "tensor 'c': cudaMemcpyAsync");
    interrupting = true;
    cuda_sim_fail("cudaMemcpyAsync", 1, 1, SIM_NO_MEMORY);
    MUST_FAIL(save(2, COUNT), CKPTD_ERR_INTERRUPTED, "the device's earlier copies");
    MUST_FAIL(fence(), CKPTD_ERR_INTERRUPTED, "a save that failed");
    interrupting = false;
    cuda_sim_hold(false);
    while (fence() == CKPTD_ERR_TIMEOUT) {
    }
    ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 0);
    close_and_expect("");
}

Test(overlap, a_save_in_windows_defers_nothing)
{
    setenv("CKPTD_MEMORY", "12M", 1);
    state[1] = trainer_tensor("b", 2, NULL, 13 * MIB);
    state[1].flags = CKPTD_DEFERRED;
    open_run(0);
    train(1);
    MUST(save(1, COUNT));
    cr_assert(job_stats(handle).saves_windowed == 1 && job_stats(handle).saves_durable == 1);
    cr_assert_eq(count_saved(1, COUNT), COUNT);
}

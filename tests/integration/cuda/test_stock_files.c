/* CUDA tensors in lone files and captures. */
#include <stdlib.h>

#include "common/util/size.h"
#include "tests/integration/cuda/trainer.h"
#include "tests/support/c/stock.h"

enum { COUNT = 3 };

static const char *const both[] = {"a.pt", "b.safetensors"};
static ckptd_tensor state[COUNT];

static void set_up(void)
{
    trainer_init();
    fixture_begin();
    state[0] = trainer_tensor("a", 1, cuda_sim_stream(1), 13 * MIB + 5);
    state[1] = trainer_tensor("b", 2, NULL, 1000);
    state[2] = trainer_tensor("c", 2, cuda_sim_stream(2), MIB + 1);
}

TestSuite(stock_files, .init = set_up, .fini = fixture_end, .timeout = TEST_LIMIT_S);

static void train(unsigned step)
{
    for (unsigned i = 0; i < COUNT; i++) {
        trainer_launch(&state[i], 10 * step + i);
    }
}

/* The later kernels are queued at once, and must not reach the file. */
static ckptd_code save(ckptd *handle, const char *path, unsigned step)
{
    train(step);
    const ckptd_code code =
        stock_save(handle, (ckptd_stock_file){.path = path}, state, COUNT, NULL);
    train(step + 20);
    for (unsigned i = 0; i < COUNT; i++) {
        cuda_sim_sync(state[i].device, state[i].stream);
    }
    return code;
}

static void expect_step(const char *path, const char *key, unsigned step)
{
    stock_read(path, key, state, COUNT);
    for (unsigned i = 0; i < COUNT; i++) {
        cr_assert(trainer_holds(&state[i], 10 * step + i), "tensor %u of %s differs", i, path);
    }
}

static void save_lone_files(uint64_t windowed_count)
{
    ckptd *handle = stock_open();
    for (unsigned i = 0; i < COUNT_OF(both); i++) {
        MUST(save(handle, both[i], i));
    }
    cr_assert_eq(job_stats(handle).saves_windowed, windowed_count);
    job_close(handle);
    for (unsigned i = 0; i < COUNT_OF(both); i++) {
        expect_step(both[i], NULL, i);
    }
    trainer_assert_released();
    trainer_assert_thread_untouched();
}

Test(stock_files, lone_files_hold_the_values_at_the_call)
{
    save_lone_files(0);
}

Test(stock_files, they_do_so_in_windows_too)
{
    setenv("CKPTD_MEMORY", "12M", 1);
    save_lone_files(2);
}

Test(stock_files, a_capture_ends_while_its_copies_are_still_queued)
{
    ckptd *handle = job_open("run", NULL);
    const char *path = NULL;
    MUST(ckptd_prepare(handle, state, COUNT, 20 * MIB, &fixture_error));
    MUST(ckptd_capture_begin(handle, 1, &path, &fixture_error));
    MUST(save(handle, both[0], 1));
    MUST(save(handle, both[1], 1));
    MUST(ckptd_capture_end(handle, NULL, NULL, &fixture_error));
    job_wait(handle);

    MUST(ckptd_capture_begin(handle, 2, &path, &fixture_error));
    cuda_sim_hold(true);
    train(2);
    MUST(stock_save(handle, (ckptd_stock_file){.path = both[0]}, state, COUNT, NULL));
    MUST(ckptd_capture_end(handle, NULL, NULL, &fixture_error));
    cr_assert_gt(cuda_sim_count(CUDA_SIM_QUEUED_COPIES), 0);
    cuda_sim_hold(false);
    job_close(handle);
    expect_step("run/000001-step-1", "b", 1);
    expect_step("run/000002-step-2", "a", 2);
    trainer_assert_released();
}

Test(stock_files, a_device_that_fails_under_a_file_fails_its_capture)
{
    ckptd *handle = job_open("run", NULL);
    const char *path = NULL;
    MUST(ckptd_prepare(handle, state, COUNT, 0, &fixture_error));
    MUST(ckptd_capture_begin(handle, 1, &path, &fixture_error));
    cuda_sim_launch_fault(state[0].device, state[0].stream);
    ckptd_ticket ticket = 0;
    cuda_sim_hold(true);
    MUST(stock_save(handle, (ckptd_stock_file){.path = both[0]}, state, COUNT, NULL));
    MUST(ckptd_capture_end(handle, NULL, &ticket, &fixture_error));
    cuda_sim_hold(false);
    MUST_FAIL(ckptd_wait(handle, ticket, &fixture_error), CKPTD_ERR_CUDA, both[0]);
    ckptd_close(handle, NULL);
    job_expect_steps("run", "");
}

Test(stock_files, a_view_is_read_onto_a_device)
{
    static const uint64_t count = 100;
    ckptd_tensor pair[] = {state[1],
                           {.struct_size = sizeof(ckptd_tensor),
                            .name = "start",
                            .dtype = CKPTD_UINT8,
                            .ndim = 1,
                            .shape = &count,
                            .alias_of = "b",
                            .view = (const uint64_t[]){0, 1}}};
    ckptd *handle = stock_open();
    trainer_launch(&state[1], 7);
    MUST(stock_save(handle, (ckptd_stock_file){.path = "a.pt"}, pair, COUNT_OF(pair), NULL));
    job_close(handle);
    const ckptd_tensor target = trainer_tensor("start", 3, NULL, count);
    stock_read("a.pt", NULL, &target, 1);
    cr_assert(trainer_holds(&target, 7));
}

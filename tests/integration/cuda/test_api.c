/* CUDA tensors through the public API, a real daemon and a real disk. */
#include "client/lib/cuda/pins.h"
#include "tests/integration/cuda/trainer.h"

enum { SMALL = 10000, LARGE = (9 << 20) + 12, COUNT = 6, SHORT_MS = 500 };

static const char run[] = "run";
static ckptd *handle;
static ckptd_tensor state[COUNT];

static void set_up(void)
{
    trainer_init();
    fixture_begin();
}

static void tear_down(void)
{
    cuda_sim_hold(false);
    ckptd_close(handle, NULL);
    fixture_end();
}

TestSuite(api, .init = set_up, .fini = tear_down, .timeout = TEST_LIMIT_S);

static void open_run(uint64_t timeout_ms)
{
    ckptd_options options = CKPTD_OPTIONS_INIT;
    options.hooks = fixture_hooks();
    options.timeout_ms = timeout_ms;
    MUST(ckptd_open(run, &options, &handle, &fixture_error));
}

static ckptd_code close_run(void)
{
    ckptd *closing = handle;
    handle = NULL;
    return ckptd_close(closing, &fixture_error);
}

static ckptd_tensor on_host(ckptd_tensor tensor)
{
    tensor.memory = CKPTD_HOST;
    tensor.device = 0;
    tensor.stream = NULL;
    tensor.data = tensor.size_bytes > 0 ? trainer_slot(tensor.size_bytes) : NULL;
    return tensor;
}

/* Four tensors on devices 1 and 2, an empty one, and one on the host. */
enum { ON_DEVICES = 4, HOST = 5 };

static void make_state(void)
{
    state[0] = trainer_tensor("a", 1, cuda_sim_stream(1), SMALL);
    state[1] = trainer_tensor("b", 2, NULL, LARGE);
    state[2] = trainer_tensor("c", 1, NULL, 8);
    state[3] = trainer_tensor("d", 2, cuda_sim_stream(2), SMALL + 1);
    state[4] = trainer_tensor("empty", 1, NULL, 0);
    state[HOST] = on_host(trainer_tensor("host", 1, NULL, SMALL));
}

static void train(unsigned seed)
{
    for (unsigned i = 0; i < ON_DEVICES; i++) {
        trainer_launch(&state[i], seed + i);
    }
    pattern_fill(state[HOST].data, SMALL, seed + HOST);
}

static void sync_all(void)
{
    for (unsigned i = 0; i < ON_DEVICES; i++) {
        cuda_sim_sync(state[i].device, state[i].stream);
    }
}

static ckptd_ticket save(int64_t step)
{
    ckptd_ticket ticket = 0;
    MUST(ckptd_save(handle, step, state, COUNT, NULL, &ticket, &fixture_error));
    return ticket;
}

/* Reads the latest checkpoint to the host. Gives how many device tensors were saved right. */
static unsigned count_saved(int64_t expected_step, unsigned seed)
{
    ckptd_tensor copies[COUNT];
    int64_t step = -1;
    for (unsigned i = 0; i < COUNT; i++) {
        copies[i] = on_host(state[i]);
    }
    MUST(ckptd_restore(handle, copies, COUNT, NULL, &step, &fixture_error));
    cr_assert_eq(step, expected_step);
    cr_assert(pattern_matches(copies[HOST].data, SMALL, seed + HOST));
    unsigned right = 0;
    for (unsigned i = 0; i < ON_DEVICES; i++) {
        right += pattern_matches(copies[i].data, copies[i].size_bytes, seed + i);
    }
    return right;
}

/* The devices are held, so that the library's thread cannot hurry the copies ahead of the next
 * step; a save that waited for a device would never return. */
static unsigned save_between_steps(int64_t step)
{
    const unsigned seed = 10 * (unsigned)step;
    cuda_sim_hold(true);
    train(seed);
    cr_assert_eq(ckptd_save_state(handle, save(step)), CKPTD_ACCEPTED);
    train(seed + 100);
    sync_all();
    cuda_sim_hold(false);
    return count_saved(step, seed);
}

static size_t count_checkpoints(void)
{
    ckptd_listing *listing = NULL;
    MUST(ckptd_list(run, &listing, &fixture_error));
    const size_t count = ckptd_listing_count(listing);
    ckptd_listing_free(listing);
    return count;
}

static ckptd_stats stats(void)
{
    ckptd_stats now = CKPTD_STATS_INIT;
    ckptd_get_stats(handle, &now);
    return now;
}

Test(api, a_save_from_several_devices_and_the_host_holds_the_values_at_the_call)
{
    make_state();
    open_run(0);
    for (int64_t step = 1; step <= 3; step++) {
        cr_assert_eq(save_between_steps(step), ON_DEVICES);
    }
    MUST(close_run());
    cr_assert_str_empty(fixture_warnings);
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 0x6);
    trainer_assert_released();
    trainer_assert_thread_untouched();
}

Test(api, the_checkpoint_is_wrong_without_the_side_streams_wait)
{
    make_state();
    open_run(0);
    cuda_sim_drop_waits(CUDA_SIM_SIDE_WAITS);
    cr_assert_eq(save_between_steps(1), 0);
}

Test(api, the_checkpoint_is_wrong_without_the_trainers_wait)
{
    make_state();
    open_run(0);
    cuda_sim_drop_waits(CUDA_SIM_TRAINER_WAITS);
    cr_assert_eq(save_between_steps(1), 0);
}

Test(api, prepare_pins_the_slots_once)
{
    make_state();
    open_run(0);
    MUST(ckptd_prepare(handle, state, COUNT, 0, &fixture_error));
    cr_assert_eq(stats().slots, 2);
    cr_assert_eq(stats().pinned, 2);
    ASSERT_COUNT(CUDA_SIM_PINNED_COPIES, 0);
    ASSERT_COUNT(CUDA_SIM_REGISTRATIONS, 2);
    for (unsigned step = 1; step <= 5; step++) {
        train(10 * step);
        save(step);
    }
    cr_assert_eq(count_saved(5, 50), ON_DEVICES);
    ASSERT_COUNT(CUDA_SIM_REGISTRATIONS, 2);
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
}

Test(api, slots_are_pinned_again_when_the_state_grows)
{
    make_state();
    open_run(0);
    MUST(ckptd_save(handle, 0, state, 1, NULL, NULL, &fixture_error));
    for (int64_t step = 1; step <= 2; step++) {
        cr_assert_eq(save_between_steps(step), ON_DEVICES);
    }
    MUST(close_run());
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
    trainer_assert_released();
}

Test(api, a_failed_pin_warns_and_the_save_goes_on_unpinned)
{
    make_state();
    open_run(0);
    cuda_sim_fail("cudaHostRegister", 0, 100, SIM_NO_MEMORY);
    MUST(ckptd_prepare(handle, state, COUNT, 0, &fixture_error));
    train(10);
    save(1);
    train(110);
    sync_all();
    cr_assert_eq(count_saved(1, 10), ON_DEVICES);
    cr_assert_not_null(strstr(fixture_warnings, "cudaHostRegister"), "%s", fixture_warnings);
    cr_assert_eq(stats().pinned, 0);
    ASSERT_COUNT(CUDA_SIM_PINNED_COPIES, 0);
    trainer_assert_thread_untouched();
}

/* The save is refused in time, and the handle serves again once the device does. */
static void save_beside_a_stuck_stream(const char *message)
{
    ckptd_ticket ticket = 1;
    cuda_sim_hold(true);
    train(10);
    MUST_FAIL(ckptd_save(handle, 1, state, COUNT, NULL, &ticket, &fixture_error), CKPTD_ERR_TIMEOUT,
              message);
    cr_assert_eq(ticket, 0);
    cr_assert_eq(ckptd_fence(handle, &fixture_error), CKPTD_ERR_TIMEOUT);
    cuda_sim_hold(false);
    train(20);
    save(2);
    cr_assert_eq(count_saved(2, 20), ON_DEVICES);
    cr_assert_eq(count_checkpoints(), 1);
}

Test(api, a_save_into_an_unpinned_slot_times_out_on_a_stuck_stream)
{
    make_state();
    open_run(SHORT_MS);
    cuda_sim_fail("cudaHostRegister", 0, 100, SIM_NO_MEMORY);
    save_beside_a_stuck_stream("the work queued on the tensors' streams");
}

Test(api, a_copy_that_cannot_be_queued_beside_a_stuck_stream_times_out)
{
    make_state();
    open_run(SHORT_MS);
    cuda_sim_fail("cudaMemcpyAsync", 2, 1, SIM_INVALID_VALUE);
    save_beside_a_stuck_stream("cudaMemcpyAsync");
}

Test(api, pinning_may_take_longer_than_the_timeout)
{
    setenv("CKPTD_MEMORY", "900M", 1);
    make_state();
    open_run(3 * (uint64_t)SHORT_MS);
    cuda_sim_slow_pinning(SHORT_MS + 100);
    MUST(ckptd_prepare(handle, state, COUNT, 2 * CUDA_WINDOW_BYTES, &fixture_error));
    cr_assert_eq(stats().pinned, 1);
    ASSERT_COUNT(CUDA_SIM_REGISTRATIONS, 3);
}

Test(api, a_restore_makes_no_slots_and_prepare_pins_them_for_the_first_save)
{
    make_state();
    open_run(0);
    save(1);
    MUST(close_run());

    open_run(0);
    MUST(ckptd_restore(handle, state, COUNT, NULL, NULL, &fixture_error));
    cr_assert_eq(stats().slots, 0);
    MUST(ckptd_prepare(handle, state, COUNT, 0, &fixture_error));
    cr_assert_eq(stats().pinned, 2);
    const uint64_t registrations = cuda_sim_count(CUDA_SIM_REGISTRATIONS);
    cr_assert_eq(save_between_steps(2), ON_DEVICES);
    ASSERT_COUNT(CUDA_SIM_REGISTRATIONS, registrations);
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 0x6);
}

Test(api, a_kernel_fault_fails_that_save_and_commits_nothing)
{
    make_state();
    open_run(0);
    cr_assert_eq(save_between_steps(1), ON_DEVICES);
    cuda_sim_launch_fault(2, NULL);
    const ckptd_ticket ticket = save(2);
    MUST_FAIL(ckptd_wait(handle, ticket, &fixture_error), CKPTD_ERR_CUDA, "CUDA error 700");
    cr_assert_eq(ckptd_save_state(handle, ticket), CKPTD_FAILED);
    cr_assert_eq(count_checkpoints(), 1);
    cr_assert_eq(count_saved(1, 10), ON_DEVICES);
    EVENTUALLY(fixture_status_has("\"failing\":true,\"last_error\":{\"code\":\"cuda\""));
    cr_assert(fixture_status_has("\"last_accepted_step\":2,\"last_staged_step\":1"));

    /* The device stays broken, but no slot is lost to it. */
    for (int64_t step = 3; step <= 5; step++) {
        ckptd_ticket refused = 1;
        MUST_FAIL(ckptd_save(handle, step, state, COUNT, NULL, &refused, &fixture_error),
                  CKPTD_ERR_CUDA, "CUDA error 700");
        cr_assert_eq(refused, 0);
    }
    MUST(ckptd_save(handle, 6, &state[HOST], 1, NULL, NULL, &fixture_error));
    MUST(close_run());
    cr_assert_eq(count_checkpoints(), 2);
}

Test(api, a_copy_that_cannot_be_queued_loses_no_slot)
{
    make_state();
    open_run(0);
    for (int round = 0; round < 3; round++) {
        ckptd_ticket ticket = 1;
        cuda_sim_fail("cudaMemcpyAsync", 2, 1, SIM_INVALID_VALUE);
        MUST_FAIL(ckptd_save(handle, 1, state, COUNT, NULL, &ticket, &fixture_error),
                  CKPTD_ERR_CUDA, "cudaMemcpyAsync");
        cr_assert_eq(ticket, 0);
    }
    cr_assert_eq(save_between_steps(2), ON_DEVICES);
    cr_assert_eq(count_checkpoints(), 1);
}

Test(api, a_save_during_capture_is_refused_and_one_under_way_breaks_no_capture)
{
    cuda_graph graph = NULL;
    ckptd_ticket ticket = 1;
    make_state();
    open_run(0);
    cuda_sim_hold(true);
    train(10);
    const ckptd_ticket first = save(1);
    cr_assert_eq(cudaSetDevice(1), CUDA_OK);
    cr_assert_eq(cudaStreamBeginCapture(state[0].stream, GPU_CAPTURE_MODE_GLOBAL), CUDA_OK);
    cuda_sim_hold(false);
    MUST_FAIL(ckptd_save(handle, 2, state, COUNT, NULL, &ticket, &fixture_error), CKPTD_ERR_INVALID,
              "tensor 'a': its stream is capturing");
    cr_assert_eq(ticket, 0);
    MUST(ckptd_wait(handle, first, &fixture_error));
    cr_assert_eq(cudaStreamEndCapture(state[0].stream, &graph), CUDA_OK);
    cr_assert_eq(count_saved(1, 10), ON_DEVICES);
}

Test(api, after_a_fence_the_memory_may_be_written_from_anywhere)
{
    make_state();
    open_run(0);
    train(10);
    const ckptd_ticket ticket = save(1);
    MUST(ckptd_fence(handle, &fixture_error));
    ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 0);
    cr_assert_neq(ckptd_save_state(handle, ticket), CKPTD_ACCEPTED);
    for (unsigned i = 0; i < ON_DEVICES; i++) {
        cuda_sim_write(state[i].data, trainer_slot(LARGE), state[i].size_bytes);
    }
    cr_assert_eq(count_saved(1, 10), ON_DEVICES);
}

Test(api, a_fence_on_a_stuck_device_times_out_and_nothing_is_handed_over)
{
    make_state();
    open_run(SHORT_MS);
    cuda_sim_hold(true);
    train(10);
    const ckptd_ticket ticket = save(1);
    cr_assert_eq(ckptd_fence(handle, &fixture_error), CKPTD_ERR_TIMEOUT);
    cr_assert_eq(ckptd_save_state(handle, ticket), CKPTD_ACCEPTED);

    /* Closing leaves the handle and its slots to the device, which is no leak to report. */
    static ckptd *volatile abandoned;
    abandoned = handle;
    handle = NULL;
    cr_assert_eq(ckptd_close(abandoned, NULL), CKPTD_ERR_TIMEOUT);
    cr_assert_gt(cuda_sim_count(CUDA_SIM_PINNED_BYTES), 0);
    cr_assert_eq(count_checkpoints(), 0);
}

Test(api, a_restore_fills_devices_after_the_work_queued_on_their_streams)
{
    int64_t step = -1;
    make_state();
    open_run(0);
    train(10);
    save(1);
    MUST(close_run());

    open_run(0);
    train(20);
    MUST(ckptd_restore(handle, state, COUNT, NULL, &step, &fixture_error));
    cr_assert_eq(step, 1);
    for (int round = 0; round < 2; round++) {
        for (unsigned i = 0; i < ON_DEVICES; i++) {
            cr_assert(trainer_holds(&state[i], 10 + i), "%s", state[i].name);
        }
        sync_all();
    }
    cr_assert(pattern_matches(state[HOST].data, SMALL, 10 + HOST));
    cr_assert_eq(save_between_steps(2), ON_DEVICES);
    MUST(close_run());
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 0x6);
    trainer_assert_released();
    trainer_assert_thread_untouched();
}

Test(api, a_range_across_chunks_is_read_to_another_device)
{
    const uint64_t offset = 1001;
    const uint64_t extent = LARGE - 2002;
    ckptd_reader *reader = NULL;
    make_state();
    open_run(0);
    train(10);
    save(1);
    MUST(close_run());

    ckptd_tensor part = trainer_tensor("b", 3, NULL, extent);
    part.shape = state[1].shape;
    part.part = CKPTD_RANGE;
    part.part_offset = &offset;
    part.part_extent = &extent;
    MUST(ckptd_reader_open(run, NULL, &reader, &fixture_error));
    MUST(ckptd_reader_read(reader, &part, 1, &fixture_error));
    ckptd_reader_close(reader);
    char *whole = trainer_slot(LARGE);
    char *got = trainer_slot(extent);
    pattern_fill(whole, LARGE, 11);
    cuda_sim_read(got, part.data, extent);
    cr_assert_eq(memcmp(got, whole + offset, extent), 0);
}

Test(api, a_restore_to_a_stuck_device_times_out)
{
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.timeout_ms = 50;
    make_state();
    open_run(0);
    MUST(ckptd_wait(handle, save(1), &fixture_error));
    train(20);
    cuda_sim_hold(true);
    MUST_FAIL(ckptd_restore(handle, state, COUNT, &options, NULL, &fixture_error),
              CKPTD_ERR_TIMEOUT, "the work queued on its stream");
}

Test(api, host_tensors_make_no_cuda_call)
{
    const ckptd_tensor tensor = on_host(trainer_tensor("w", 0, NULL, SMALL));
    open_run(0);
    pattern_fill(tensor.data, SMALL, 1);
    MUST(ckptd_prepare(handle, &tensor, 1, 0, &fixture_error));
    MUST(ckptd_save(handle, 1, &tensor, 1, NULL, NULL, &fixture_error));
    MUST(ckptd_fence(handle, &fixture_error));
    pattern_fill(tensor.data, SMALL, 2);
    MUST(ckptd_restore(handle, &tensor, 1, NULL, NULL, &fixture_error));
    MUST(close_run());
    cr_assert(pattern_matches(tensor.data, SMALL, 1));
    ASSERT_COUNT(CUDA_SIM_CALLS, 0);
}

Test(api, what_was_saved_from_devices_loads_to_the_host_with_no_cuda_call)
{
    make_state();
    open_run(0);
    train(10);
    save(1);
    MUST(close_run());
    const uint64_t calls = cuda_sim_count(CUDA_SIM_CALLS);
    open_run(0);
    cr_assert_eq(count_saved(1, 10), ON_DEVICES);
    MUST(close_run());
    ASSERT_COUNT(CUDA_SIM_CALLS, calls);
}

Test(api, bad_cuda_input_is_refused_and_the_handle_goes_on)
{
    make_state();
    open_run(0);
    cuda_sim_fail("cudaGetDeviceCount", 0, 1, CUDA_OLD_DRIVER);
    MUST_FAIL(ckptd_save(handle, 1, state, COUNT, NULL, NULL, &fixture_error), CKPTD_ERR_CUDA,
              "no NVIDIA driver");
    state[0].device = 7;
    MUST_FAIL(ckptd_prepare(handle, state, COUNT, 0, &fixture_error), CKPTD_ERR_INVALID,
              "no CUDA device 7");
    state[0].device = 1;
    state[2].device = 2;
    MUST_FAIL(ckptd_save(handle, 1, state, COUNT, NULL, NULL, &fixture_error), CKPTD_ERR_INVALID,
              "its memory is on device 1");
    state[2].device = 1;
    cr_assert_eq(save_between_steps(1), ON_DEVICES);
    cr_assert_eq(count_checkpoints(), 1);
}

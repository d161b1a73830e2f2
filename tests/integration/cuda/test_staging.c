/* Pinning and staging, through staging.h. */
#include <pthread.h>

#include "client/lib/cuda/pins.h"
#include "tests/integration/cuda/trainer.h"

enum { SIZE = 10000, MOST = 8, SLOT_BYTES = MOST * SIZE };

static cuda_stager *stager;
static char *slot;
static cuda_pins *pins;
static cuda_copy copies[MOST];
static ckptd_tensor tensors[MOST];
static size_t count;
static cuda_batch *batch;

static void set_up(void)
{
    trainer_init();
    MUST(cuda_stager_create(&stager, &fixture_error));
    slot = trainer_slot(SLOT_BYTES);
}

static void release(void)
{
    cuda_unpin(pins);
    cuda_stager_free(stager);
    pins = NULL;
    stager = NULL;
}

TestSuite(staging, .init = set_up, .fini = release, .timeout = TEST_LIMIT_S);

static void add(const char *name, int device, void *stream)
{
    tensors[count] = trainer_tensor(name, device, stream, SIZE);
    copies[count] =
        (cuda_copy){name, tensors[count].data, slot + count * SIZE, SIZE, device, stream};
    count++;
}

/* Three devices, but not device 0; streams of their own, and both kinds of default stream. */
static void add_many(void)
{
    void *shared = cuda_sim_stream(1);
    add("a", 1, shared);
    add("b", 2, NULL);
    add("c", 1, cuda_sim_stream(1));
    add("d", 3, NULL);
    add("e", 1, shared);
    add("f", 3, (void *)2); /* NOLINT(performance-no-int-to-ptr): cudaStreamPerThread */
    MUST(cuda_pin(slot, SLOT_BYTES, 1, &pins, &fixture_error));
}

static void launch_all(unsigned seed)
{
    for (size_t i = 0; i < count; i++) {
        trainer_launch(&tensors[i], seed + (unsigned)i);
    }
}

static size_t count_staged(unsigned seed)
{
    size_t right = 0;
    for (size_t i = 0; i < count; i++) {
        right += pattern_matches(copies[i].target, SIZE, seed + (unsigned)i);
    }
    return right;
}

static ckptd_code start(void)
{
    const ckptd_code code = cuda_stage_start(stager, pins, copies, count, &batch, &fixture_error);
    ckptd_error ignored;
    if (code != CKPTD_OK && batch != NULL) {
        (void)cuda_stage_finish(batch, &ignored);
    }
    return code;
}

/* A training step, a save, and the next step straight after it. Gives the tensors staged right. */
static size_t save_between_steps(unsigned seed)
{
    launch_all(seed);
    MUST(cuda_stage_check(stager, copies, count, &fixture_error));
    MUST(start());
    ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, pins != NULL ? count : 0);
    launch_all(seed + 100);
    for (size_t i = 0; i < count; i++) {
        cuda_sim_sync(tensors[i].device, tensors[i].stream);
    }
    MUST(cuda_stage_finish(batch, &fixture_error));
    return count_staged(seed);
}

Test(staging, holds_the_values_at_the_call)
{
    add_many();
    for (unsigned seed = 10; seed <= 30; seed += 10) {
        cr_assert_eq(save_between_steps(seed), count);
    }
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
    ASSERT_COUNT(CUDA_SIM_SIDE_STREAMS, 3);
    release();
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 0xe);
    trainer_assert_thread_untouched();
    trainer_assert_released();
}

Test(staging, goes_wrong_without_the_side_streams_wait)
{
    add_many();
    cuda_sim_drop_waits(CUDA_SIM_SIDE_WAITS);
    cr_assert_eq(save_between_steps(10), 0);
}

Test(staging, goes_wrong_without_the_trainers_wait)
{
    add_many();
    cuda_sim_drop_waits(CUDA_SIM_TRAINER_WAITS);
    cr_assert_eq(save_between_steps(10), 0);
}

Test(staging, works_unpinned)
{
    add("w", 0, NULL);
    cr_assert_eq(save_between_steps(10), 1);
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 1);
}

Test(staging, leaves_the_threads_device_and_capture_mode)
{
    cuda_context before = NULL;
    cuda_context after = NULL;
    unsigned mode = 1;
    add_many();
    cr_assert_eq(cudaSetDevice(2), CUDA_OK);
    cr_assert_eq(cudaThreadExchangeStreamCaptureMode(&mode), CUDA_OK);
    cr_assert_eq(cuCtxGetCurrent(&before), CUDA_OK);
    cr_assert_eq(save_between_steps(10), count);
    cr_assert_eq(cuCtxGetCurrent(&after), CUDA_OK);
    cr_assert_eq(cudaThreadExchangeStreamCaptureMode(&mode), CUDA_OK);
    cr_assert_eq(after, before);
    cr_assert_eq(mode, 1);
}

Test(staging, splits_copies_at_window_edges)
{
    const uint64_t size_bytes = 2 * CUDA_WINDOW_BYTES + SIZE;
    slot = trainer_slot(size_bytes);
    MUST(cuda_pin(slot, size_bytes, 0, &pins, &fixture_error));
    ASSERT_COUNT(CUDA_SIM_REGISTRATIONS, 3);
    add("across", 0, NULL);
    add("up to", 0, NULL);
    add("from", 0, NULL);
    copies[0].target = slot + CUDA_WINDOW_BYTES - 1;
    copies[1].target = slot + 2 * CUDA_WINDOW_BYTES - SIZE;
    copies[2].target = slot + 2 * CUDA_WINDOW_BYTES;
    launch_all(10);
    MUST(start());
    MUST(cuda_stage_finish(batch, &fixture_error));
    cr_assert_eq(count_staged(10), 3);
    ASSERT_COUNT(CUDA_SIM_PINNED_COPIES, 4);
    release();
    trainer_assert_released();
}

Test(staging, a_failed_pin_leaves_nothing_pinned)
{
    const uint64_t size_bytes = 3 * CUDA_WINDOW_BYTES;
    cuda_sim_fail("cudaHostRegister", 2, 1, SIM_NO_MEMORY);
    MUST_FAIL(cuda_pin(trainer_slot(size_bytes), size_bytes, 1, &pins, &fixture_error),
              CKPTD_ERR_CUDA, "for CUDA device 1: cudaHostRegister");
    cr_assert_null(pins);
    trainer_assert_released();
    trainer_assert_thread_untouched();
}

Test(staging, takes_empty_tensors_and_slots)
{
    copies[count++] = (cuda_copy){.name = "empty", .device = 1};
    MUST(cuda_pin(slot, 0, 1, &pins, &fixture_error));
    MUST(cuda_stage_check(stager, copies, count, &fixture_error));
    MUST(start());
    MUST(cuda_stage_finish(batch, &fixture_error));
    ASSERT_COUNT(CUDA_SIM_REGISTRATIONS, 0);
}

Test(staging, refuses_what_is_not_on_the_device_named)
{
    add("w", 1, NULL);
    copies[0].device = 4;
    MUST_FAIL(cuda_stage_check(stager, copies, 1, &fixture_error), CKPTD_ERR_INVALID,
              "tensor 'w': there is no CUDA device 4: this process sees 4");
    copies[0].device = -1;
    MUST_FAIL(start(), CKPTD_ERR_INVALID, "no CUDA device -1");
    copies[0].device = 2;
    MUST_FAIL(cuda_stage_check(stager, copies, 1, &fixture_error), CKPTD_ERR_INVALID,
              "names CUDA device 2, but its memory is on device 1");
    copies[0].source = slot;
    MUST_FAIL(cuda_stage_check(stager, copies, 1, &fixture_error), CKPTD_ERR_INVALID,
              "not device memory");
}

Test(staging, refuses_another_devices_stream)
{
    add("w", 1, cuda_sim_stream(2));
    MUST_FAIL(start(), CKPTD_ERR_CUDA, "tensor 'w': cudaEventRecord");
    cr_assert_not_null(strstr(fixture_error.message, "stream of the tensor's device"));
    trainer_assert_thread_untouched();
}

Test(staging, refuses_a_capturing_stream_and_leaves_the_capture_whole)
{
    cuda_graph graph = NULL;
    add("fine", 0, NULL);
    add("w", 0, cuda_sim_stream(0));
    cr_assert_eq(cudaStreamBeginCapture(copies[1].stream, GPU_CAPTURE_MODE_GLOBAL), CUDA_OK);
    MUST_FAIL(cuda_stage_check(stager, copies, count, &fixture_error), CKPTD_ERR_INVALID,
              "tensor 'w': its stream is capturing");
    MUST_FAIL(start(), CKPTD_ERR_INVALID, "capturing");
    ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 0);
    cr_assert_eq(cudaStreamEndCapture(copies[1].stream, &graph), CUDA_OK);

    cuda_sim_fail("cudaStreamIsCapturing", 0, 1, CUDA_CAPTURE_IMPLICIT);
    MUST_FAIL(start(), CKPTD_ERR_INVALID, "tensor 'fine': its stream is capturing");
    cr_assert_eq(cudaGetLastError(), CUDA_OK);
}

/* What the library's threads do: finish a save, and warm the other slot. */
static void *work_in_background(void *pending)
{
    ckptd_error own;
    cuda_pins *other = NULL;
    const bool fine = cuda_stage_finish(pending, &own) == CKPTD_OK &&
                      cuda_pin(trainer_slot(SLOT_BYTES), SLOT_BYTES, 2, &other, &own) == CKPTD_OK;
    cuda_unpin(other);
    return fine ? pending : NULL;
}

static void join_background(pthread_t thread)
{
    void *result = NULL;
    cr_assert_eq(pthread_join(thread, &result), 0);
    cr_assert_not_null(result);
}

Test(staging, another_thread_breaks_no_capture_and_makes_no_context)
{
    pthread_t thread;
    cuda_graph graph = NULL;
    add_many();
    launch_all(10);
    MUST(start());
    cr_assert_eq(cudaSetDevice(1), CUDA_OK);
    cr_assert_eq(cudaStreamBeginCapture(copies[0].stream, GPU_CAPTURE_MODE_GLOBAL), CUDA_OK);
    cr_assert_eq(pthread_create(&thread, NULL, work_in_background, batch), 0);
    join_background(thread);
    cr_assert_eq(cudaStreamEndCapture(copies[0].stream, &graph), CUDA_OK);
    cr_assert_eq(count_staged(10), count);
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 0xe);
}

Test(staging, a_second_save_starts_while_the_first_is_awaited)
{
    pthread_t thread;
    add("w", 1, NULL);
    char *second = slot + SIZE;
    cuda_pins *kept = NULL;
    MUST(cuda_pin(slot, SLOT_BYTES, 1, &kept, &fixture_error));
    cuda_sim_hold(true);
    launch_all(10);
    MUST(start());
    cr_assert_eq(pthread_create(&thread, NULL, work_in_background, batch), 0);
    launch_all(20);
    copies[0].target = second;
    MUST(start());
    release();
    cuda_sim_hold(false);
    MUST(cuda_stage_finish(batch, &fixture_error));
    join_background(thread);
    cr_assert(pattern_matches(slot, SIZE, 10));
    cr_assert(pattern_matches(second, SIZE, 20));
    cuda_unpin(kept);
    trainer_assert_released();
}

Test(staging, a_fault_on_one_device_fails_the_batch_and_the_others_land)
{
    add_many();
    cuda_sim_launch_fault(1, copies[0].stream);
    MUST(start());
    MUST_FAIL(cuda_stage_finish(batch, &fixture_error), CKPTD_ERR_CUDA, "from CUDA device 1");
    cr_assert_not_null(
        strstr(fixture_error.message, "(CUDA error 700); this can come from any earlier"));
    ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 0);
    MUST_FAIL(start(), CKPTD_ERR_CUDA, "CUDA error 700");
    trainer_assert_thread_untouched();
}

/* Gives how many calls of `call` a first save makes. */
static unsigned fail_each(const char *call)
{
    for (unsigned skip = 0;; skip++) {
        cuda_stager_free(stager);
        MUST(cuda_stager_create(&stager, &fixture_error));
        cuda_sim_fail(call, skip, 1, SIM_NO_MEMORY);
        const ckptd_code code = start();
        cuda_sim_fail(call, 0, 0, CUDA_OK);
        if (code == CKPTD_OK) {
            MUST(cuda_stage_finish(batch, &fixture_error));
            return skip;
        }
        MUST_FAIL(code, CKPTD_ERR_CUDA, call);
        ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 0);
        trainer_assert_thread_untouched();
        cr_assert_eq(save_between_steps(skip + 1), count);
    }
}

Test(staging, any_failed_call_leaves_no_copy_running_and_the_next_save_works)
{
    static const char *const calls[] = {
        "cuCtxPushCurrent_v2",      "cudaStreamIsCapturing", "cudaStreamCreateWithFlags",
        "cudaEventCreateWithFlags", "cudaEventRecord",       "cudaStreamWaitEvent",
        "cudaMemcpyAsync"};
    add_many();
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        cr_assert_geq(fail_each(calls[i]), 3, "%s", calls[i]);
    }
    release();
    trainer_assert_released();
}

Test(staging, outlives_the_runtime_at_exit)
{
    add_many();
    MUST(start());
    cuda_sim_shut_down();
    MUST_FAIL(cuda_stage_finish(batch, &fixture_error), CKPTD_ERR_CUDA, "the process is exiting");
    release();
}

/* Copies to the device, through upload.h. */
#include <pthread.h>

#include "client/lib/cuda/upload.h"
#include "common/util/size.h"
#include "tests/integration/cuda/trainer.h"

enum { BUFFER_BYTES = 65536, SIZE = 10 * BUFFER_BYTES + 123, LANES = 3, LONG_MS = 50000 };

static cuda_upload *upload;

TestSuite(upload, .init = trainer_init, .timeout = TEST_LIMIT_S);

typedef struct job {
    const ckptd_tensor *tensor;
    unsigned lane;
    size_t piece_bytes;
    unsigned seed;
    ckptd_error error;
} job;

static void *send_tensor(void *argument)
{
    job *work = argument;
    const ckptd_tensor *tensor = work->tensor;
    char *bytes = trainer_slot(tensor->size_bytes);
    pattern_fill(bytes, tensor->size_bytes, work->seed);
    for (size_t offset = 0; offset < tensor->size_bytes; offset += work->piece_bytes) {
        const size_t size_bytes = size_min(work->piece_bytes, tensor->size_bytes - offset);
        void *buffer = NULL;
        if (cuda_upload_buffer(upload, work->lane, size_bytes, &buffer, &work->error) != CKPTD_OK ||
            cuda_upload_send(upload, work->lane, tensor->device, (char *)tensor->data + offset,
                             memcpy(buffer, bytes + offset, size_bytes), size_bytes,
                             &work->error) != CKPTD_OK) {
            break;
        }
    }
    return NULL;
}

static ckptd_code send_here(const ckptd_tensor *tensor, size_t piece_bytes, unsigned seed)
{
    job work = {.tensor = tensor, .piece_bytes = piece_bytes, .seed = seed};
    send_tensor(&work);
    fixture_error = work.error;
    return fixture_error.code;
}

static ckptd_code begin(const ckptd_tensor *tensors, size_t count, uint64_t timeout_ms)
{
    return cuda_upload_begin(tensors, count, LANES, BUFFER_BYTES, timeout_ms, &upload,
                             &fixture_error);
}

Test(upload, lanes_write_several_devices_after_the_work_queued)
{
    const ckptd_tensor tensors[LANES] = {trainer_tensor("a", 1, NULL, SIZE),
                                         trainer_tensor("b", 1, cuda_sim_stream(1), SIZE),
                                         trainer_tensor("c", 3, cuda_sim_stream(3), SIZE)};
    static const size_t pieces[LANES] = {BUFFER_BYTES, 1001, BUFFER_BYTES / 2 + 1};
    job jobs[LANES];
    pthread_t threads[LANES];
    for (unsigned i = 0; i < LANES; i++) {
        trainer_launch(&tensors[i], 99);
    }
    MUST(begin(tensors, LANES, LONG_MS));
    for (unsigned i = 0; i < LANES; i++) {
        jobs[i] = (job){.tensor = &tensors[i], .lane = i, .piece_bytes = pieces[i], .seed = i};
        cr_assert_eq(pthread_create(&threads[i], NULL, send_tensor, &jobs[i]), 0);
    }
    for (unsigned i = 0; i < LANES; i++) {
        cr_assert_eq(pthread_join(threads[i], NULL), 0);
        cr_assert_eq(jobs[i].error.code, CKPTD_OK, "%s", jobs[i].error.message);
    }
    MUST(cuda_upload_end(upload, &fixture_error));
    for (unsigned i = 0; i < LANES; i++) {
        cr_assert(trainer_holds(&tensors[i], i));
        cuda_sim_sync(tensors[i].device, tensors[i].stream);
        cr_assert(trainer_holds(&tensors[i], i));
    }
    ASSERT_COUNT(CUDA_SIM_REGISTRATIONS, 2 * LANES);
    ASSERT_COUNT(CUDA_SIM_PAGEABLE_COPIES, 0);
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 0xa);
    trainer_assert_released();
    trainer_assert_thread_untouched();
}

Test(upload, a_buffer_shared_by_two_devices_waits_for_both)
{
    const ckptd_tensor tensors[] = {trainer_tensor("a", 1, NULL, 100),
                                    trainer_tensor("b", 2, NULL, SIZE)};
    MUST(begin(tensors, 2, LONG_MS));
    MUST(send_here(&tensors[0], 100, 1));
    MUST(send_here(&tensors[1], 1000, 2));
    MUST(cuda_upload_end(upload, &fixture_error));
    cr_assert(trainer_holds(&tensors[0], 1));
    cr_assert(trainer_holds(&tensors[1], 2));
}

Test(upload, works_when_nothing_can_be_pinned)
{
    const ckptd_tensor tensor = trainer_tensor("w", 0, NULL, SIZE);
    cuda_sim_fail("cudaHostRegister", 0, 100, SIM_NO_MEMORY);
    MUST(begin(&tensor, 1, LONG_MS));
    MUST(send_here(&tensor, BUFFER_BYTES, 1));
    MUST(cuda_upload_end(upload, &fixture_error));
    cr_assert(trainer_holds(&tensor, 1));
    ASSERT_COUNT(CUDA_SIM_PINNED_COPIES, 0);
    trainer_assert_thread_untouched();
}

Test(upload, host_tensors_make_no_cuda_call)
{
    const ckptd_tensor tensor = CKPTD_TENSOR_INIT;
    MUST(begin(&tensor, 1, LONG_MS));
    MUST(cuda_upload_end(upload, &fixture_error));
    ASSERT_COUNT(CUDA_SIM_CALLS, 0);
}

Test(upload, refuses_bad_targets_and_a_capturing_stream)
{
    cuda_graph graph = NULL;
    ckptd_tensor tensor = trainer_tensor("w", 0, cuda_sim_stream(0), SIZE);
    cr_assert_eq(cudaStreamBeginCapture(tensor.stream, GPU_CAPTURE_MODE_GLOBAL), CUDA_OK);
    MUST_FAIL(begin(&tensor, 1, LONG_MS), CKPTD_ERR_INVALID, "capturing");
    cr_assert_eq(cudaStreamEndCapture(tensor.stream, &graph), CUDA_OK);
    tensor.stream = NULL;
    tensor.device = 1;
    MUST_FAIL(begin(&tensor, 1, LONG_MS), CKPTD_ERR_INVALID, "its memory is on device 0");
    tensor.device = 1000;
    MUST_FAIL(begin(&tensor, 1, LONG_MS), CKPTD_ERR_INVALID, "no CUDA device 1000");
    trainer_assert_released();
}

Test(upload, a_stuck_stream_times_out_before_anything_is_queued)
{
    const ckptd_tensor tensor = trainer_tensor("w", 2, NULL, SIZE);
    trainer_launch(&tensor, 1);
    cuda_sim_hold(true);
    MUST_FAIL(begin(&tensor, 1, 50), CKPTD_ERR_TIMEOUT,
              "device 2: tensor 'w': waited 0.05 s for the work queued on its stream");
    trainer_assert_released();
    trainer_assert_thread_untouched();
}

Test(upload, a_stuck_device_times_out_and_keeps_the_buffers_that_it_may_read)
{
    const ckptd_tensor tensor = trainer_tensor("w", 0, NULL, SIZE);
    MUST(begin(&tensor, 1, 50));
    cuda_sim_hold(true);
    MUST_FAIL(send_here(&tensor, BUFFER_BYTES, 1), CKPTD_ERR_TIMEOUT, "for a copy");
    MUST_FAIL(cuda_upload_end(upload, &fixture_error), CKPTD_ERR_TIMEOUT, "may still land later");
    ASSERT_COUNT(CUDA_SIM_PINNED_BYTES, 2 * BUFFER_BYTES);
}

Test(upload, a_fault_is_reported)
{
    const ckptd_tensor tensor = trainer_tensor("w", 1, NULL, 100);
    MUST(begin(&tensor, 1, LONG_MS));
    MUST(send_here(&tensor, 100, 1));
    cuda_sim_launch_fault(1, NULL);
    cuda_sim_sync(1, NULL);
    MUST_FAIL(cuda_upload_end(upload, &fixture_error), CKPTD_ERR_CUDA, "CUDA error 700");
    trainer_assert_thread_untouched();
}

Test(upload, the_end_waits_for_a_copy_whose_event_failed)
{
    const ckptd_tensor tensor = trainer_tensor("w", 1, NULL, 100);
    MUST(begin(&tensor, 1, LONG_MS));
    cuda_sim_fail("cudaEventRecord", 0, 1, SIM_NO_MEMORY);
    MUST_FAIL(send_here(&tensor, 100, 1), CKPTD_ERR_CUDA, "cudaEventRecord");
    MUST(cuda_upload_end(upload, &fixture_error));
    trainer_assert_released();
}

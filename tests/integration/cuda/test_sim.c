/* The simulator keeps the rules that the other tests rely on. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/integration/cuda/trainer.h"

enum { PAGE = 4096 };

TestSuite(simulator, .timeout = TEST_LIMIT_S);

Test(simulator, the_host_cannot_read_device_memory)
{
    const void *memory = cuda_sim_alloc(0, PAGE);
    int ends[2];
    cr_assert_eq(pipe(ends), 0);
    cr_assert_eq(write(ends[1], memory, 1), -1);
}

Test(simulator, a_copy_runs_only_when_forced)
{
    const ckptd_tensor tensor = trainer_tensor("w", 0, NULL, PAGE);
    char *host = trainer_slot(PAGE);
    cuda_event unrecorded = NULL;
    cr_assert_eq(cudaHostRegister(host, PAGE, 1), CUDA_OK);
    trainer_launch(&tensor, 1);
    cr_assert_eq(cudaMemcpyAsync(host, tensor.data, PAGE, CUDA_COPY_TO_HOST, NULL), CUDA_OK);
    cr_assert_eq(cudaEventCreateWithFlags(&unrecorded, CUDA_EVENT_BLOCKING_SYNC), CUDA_OK);
    cr_assert_eq(cudaEventSynchronize(unrecorded), CUDA_OK);
    cr_assert_not(pattern_matches(host, PAGE, 1));
    cr_assert_eq(cudaStreamSynchronize(NULL), CUDA_OK);
    cr_assert(pattern_matches(host, PAGE, 1));
}

Test(simulator, a_copy_to_pageable_memory_blocks_its_caller)
{
    const ckptd_tensor tensor = trainer_tensor("w", 0, NULL, PAGE);
    char *host = trainer_slot(PAGE);
    trainer_launch(&tensor, 1);
    cr_assert_eq(cudaMemcpyAsync(host, tensor.data, PAGE, CUDA_COPY_TO_HOST, NULL), CUDA_OK);
    cr_assert(pattern_matches(host, PAGE, 1));
}

Test(simulator, registrations_have_edges)
{
    char *host = trainer_slot(3 * (size_t)PAGE);
    void *memory = cuda_sim_alloc(0, PAGE);
    cr_assert_eq(cudaHostRegister(host, 0, 1), SIM_INVALID_VALUE);
    cr_assert_eq(cudaHostRegister(host, PAGE, 1), CUDA_OK);
    cr_assert_eq(cudaHostRegister(host + PAGE, PAGE, 1), CUDA_OK);
    cr_assert_eq(cudaHostRegister(host + 8, PAGE, 1), SIM_ALREADY_REGISTERED);
    cr_assert_eq(cudaHostUnregister(host + 8), SIM_NOT_REGISTERED);
    for (size_t edge = PAGE; edge <= 2 * (size_t)PAGE; edge += PAGE) {
        cr_assert_eq(cudaMemcpyAsync(host + edge - 1, memory, 2, CUDA_COPY_TO_HOST, NULL),
                     SIM_INVALID_VALUE);
    }
    cr_assert_eq(cudaGetLastError(), SIM_INVALID_VALUE);
}

Test(simulator, unpinning_under_a_copy_aborts, .signal = SIGABRT)
{
    char *host = trainer_slot(PAGE);
    cr_assert_eq(cudaHostRegister(host, PAGE, 1), CUDA_OK);
    cr_assert_eq(cudaMemcpyAsync(host, cuda_sim_alloc(0, 8), 8, CUDA_COPY_TO_HOST, NULL), CUDA_OK);
    close(STDERR_FILENO);
    cudaHostUnregister(host);
}

Test(simulator, a_careless_thread_gets_a_context_on_device_0)
{
    cuda_event event = NULL;
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 0);
    cr_assert_eq(cudaEventCreateWithFlags(&event, 0), CUDA_OK);
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 1);
    cr_assert_eq(cudaEventRecord(event, cuda_sim_stream(1)), CUDA_BAD_HANDLE);
}

Test(simulator, a_query_in_global_mode_breaks_a_capture)
{
    cuda_stream stream = cuda_sim_stream(0);
    cuda_event event = NULL;
    cuda_graph graph = NULL;
    cr_assert_eq(cudaEventCreateWithFlags(&event, 0), CUDA_OK);
    cr_assert_eq(cudaStreamBeginCapture(stream, GPU_CAPTURE_MODE_GLOBAL), CUDA_OK);
    cr_assert_eq(cudaEventQuery(event), SIM_CAPTURE_UNSUPPORTED);
    cr_assert_eq(cudaStreamEndCapture(stream, &graph), SIM_CAPTURE_INVALIDATED);
}

Test(simulator, a_forked_child_cannot_use_it)
{
    int count = 0;
    int status = 0;
    cr_assert_eq(cudaGetDeviceCount(&count), CUDA_OK);
    const pid_t child = fork();
    if (child == 0) {
        _exit((int)cudaGetDeviceCount(&count));
    }
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_assert(WIFEXITED(status) && WEXITSTATUS(status) == CUDA_NOT_INITIALIZED);
}

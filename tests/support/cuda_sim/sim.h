/* A simulated CUDA runtime and driver in one shared library, as hostile as CUDA's rules allow.
 * Name it in CKPTD_CUDART, and drive it with the plain C calls below. PyTorch runs on it
 * too; see torch.c.
 *
 * - Nothing queued runs until something forces it, and then only what that depends on. A stream's
 *   own work runs as late as it can, so a missing event gives wrong bytes every time.
 * - Touching device memory from the host is a segmentation fault.
 * - A runtime call on a thread with no context creates one on device 0.
 * - A copy to pageable host memory returns only once it has landed.
 * - Misuse that real CUDA might not report, such as unpinning memory under a copy, aborts.
 *
 * $CKPTD_SIM_DEVICES is the number of devices (default 4), and $CKPTD_SIM_DROP_WAITS the first
 * value for cuda_sim_drop_waits. These calls are not counted as CUDA calls and need no context. A
 * NULL stream is the device's default stream. */
#ifndef CKPTD_TESTS_SUPPORT_CUDA_SIM_SIM_H
#define CKPTD_TESTS_SUPPORT_CUDA_SIM_SIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Memory and streams last until the process ends. New memory is zero. */
void *cuda_sim_alloc(int device, size_t size_bytes);
void *cuda_sim_stream(int device);

/* These two act at once, and force nothing. */
void cuda_sim_write(void *target, const void *source, size_t size_bytes);
void cuda_sim_read(void *target, const void *source, size_t size_bytes);

/* Queues a kernel that writes `bytes`, as they are now, to device memory. */
void cuda_sim_launch(int device, void *stream, void *target, const void *bytes, size_t size_bytes);

/* Queues a kernel that faults: the device then fails with error 700 for good. */
void cuda_sim_launch_fault(int device, void *stream);

/* Forces a stream's work, even while the devices are held. */
void cuda_sim_sync(int device, void *stream);

/* A small copy to the host on a trainer's stream, and the wait for it, as in loss.item(). A device
 * has one engine for such copies, so those that other streams have queued run first, even while the
 * devices are held. Gives their bytes. */
uint64_t cuda_sim_item(int device, void *stream);

/* While the devices are held, CUDA's waits block and its queries answer "not ready". */
void cuda_sim_hold(bool held);

/* Lets `skip` calls of the function `call` pass, then fails `times` of them with `status`. */
void cuda_sim_fail(const char *call, unsigned skip, unsigned times, unsigned status);

/* Makes each cudaHostRegister take this long. */
void cuda_sim_slow_pinning(unsigned delay_ms);

/* From now on every call fails as it does after the runtime's exit handler. */
void cuda_sim_shut_down(void);

/* Makes cudaStreamWaitEvent do nothing, to show that the tests notice. The trainer's streams are
 * the default ones and those from cuda_sim_stream; the others are side streams. */
enum { CUDA_SIM_SIDE_WAITS = 1, CUDA_SIM_TRAINER_WAITS = 2 };
void cuda_sim_drop_waits(unsigned which);

typedef enum cuda_sim_counter {
    CUDA_SIM_CALLS = 0,
    CUDA_SIM_CONTEXTS = 1,      /* a bit for each device that has one */
    CUDA_SIM_REGISTRATIONS = 2, /* ever made */
    CUDA_SIM_PINNED_BYTES = 3,  /* now */
    CUDA_SIM_SIDE_STREAMS = 4,  /* now */
    CUDA_SIM_EVENTS = 5,        /* now */
    CUDA_SIM_QUEUED_COPIES = 6, /* now */
    CUDA_SIM_PINNED_COPIES = 7, /* ever queued */
    CUDA_SIM_PAGEABLE_COPIES = 8,
    CUDA_SIM_COUNTERS
} cuda_sim_counter;

uint64_t cuda_sim_count(cuda_sim_counter counter);

#endif

/* Works on one device from any thread, and leaves the thread as it was. */
#ifndef CKPTD_LIB_CUDA_DEVICE_GUARD_H
#define CKPTD_LIB_CUDA_DEVICE_GUARD_H

#include <stdbool.h>

#include "client/lib/cuda/runtime.h"

typedef struct cuda_device_guard {
    const cuda_api *api;
    unsigned capture_mode; /* the thread's own */
} cuda_device_guard;

/* Makes the device's primary context current, and relaxes the thread's capture mode so that our
 * calls do not break a graph capture elsewhere in the process. */
ckptd_code cuda_device_guard_enter(cuda_device_guard *guard, int device, ckptd_error *error);
void cuda_device_guard_leave(cuda_device_guard *guard);

/* For clean-up. It is false in a forked child and once the runtime has shut down at exit, where
 * there is nothing left to release. */
bool cuda_device_guard_try(cuda_device_guard *guard, int device);

/* Clean-up under a guard of its own. NULL is fine. Work that is queued goes on. */
void cuda_release_event(int device, cuda_event event);
void cuda_release_stream(int device, cuda_stream stream);

#endif

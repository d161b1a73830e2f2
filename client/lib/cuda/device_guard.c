#include "client/lib/cuda/device_guard.h"

#include <stdatomic.h>

#include "common/util/error.h"

/* Retained for the life of the process, as the runtime retains them. */
static _Atomic(cuda_context) contexts[CUDA_MAX_DEVICES];

static ckptd_code primary_context(const cuda_api *api, int device, cuda_context *context,
                                  ckptd_error *error)
{
    if (device < 0 || device >= api->device_count) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "there is no CUDA device %d: this process sees %d", device,
                         api->device_count);
    }
    *context = contexts[device];
    if (*context == NULL) {
        int handle = 0;
        TRY(CUDA_CALL(api, error, cuDeviceGet, &handle, device));
        TRY(CUDA_CALL(api, error, cuDevicePrimaryCtxRetain, context, handle));
        contexts[device] = *context;
    }
    return CKPTD_OK;
}

ckptd_code cuda_device_guard_enter(cuda_device_guard *guard, int device, ckptd_error *error)
{
    const cuda_api *api = NULL;
    cuda_context context = NULL;
    TRY(cuda_runtime_get(&api, error));
    TRY(primary_context(api, device, &context, error));
    TRY(CUDA_CALL(api, error, cuCtxPushCurrent_v2, context));

    /* Only now: on a thread with no context, this call would create one on device 0. */
    *guard = (cuda_device_guard){.api = api, .capture_mode = CUDA_CAPTURE_MODE_RELAXED};
    const ckptd_code code =
        CUDA_CALL(api, error, cudaThreadExchangeStreamCaptureMode, &guard->capture_mode);
    if (code != CKPTD_OK) {
        (void)api->cuCtxPopCurrent_v2(&context);
    }
    return code;
}

void cuda_device_guard_leave(cuda_device_guard *guard)
{
    const cuda_api *api = guard->api;
    cuda_context context = NULL;
    cuda_forget(api, api->cudaThreadExchangeStreamCaptureMode(&guard->capture_mode));
    (void)api->cuCtxPopCurrent_v2(&context);
}

bool cuda_device_guard_try(cuda_device_guard *guard, int device)
{
    ckptd_error ignored;
    return cuda_device_guard_enter(guard, device, &ignored) == CKPTD_OK;
}

void cuda_release_event(int device, cuda_event event)
{
    cuda_device_guard guard;
    if (event != NULL && cuda_device_guard_try(&guard, device)) {
        cuda_forget(guard.api, guard.api->cudaEventDestroy(event));
        cuda_device_guard_leave(&guard);
    }
}

void cuda_release_stream(int device, cuda_stream stream)
{
    cuda_device_guard guard;
    if (stream != NULL && cuda_device_guard_try(&guard, device)) {
        cuda_forget(guard.api, guard.api->cudaStreamDestroy(stream));
        cuda_device_guard_leave(&guard);
    }
}

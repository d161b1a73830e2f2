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

ckptd_code cuda_scope_enter(cuda_scope *scope, int device, ckptd_error *error)
{
    const cuda_api *api = NULL;
    cuda_context context = NULL;
    TRY(cuda_runtime_get(&api, error));
    TRY(primary_context(api, device, &context, error));
    TRY(CUDA_CALL(api, error, cuCtxPushCurrent_v2, context));

    /* Only now: on a thread with no context, this call would create one on device 0. */
    *scope = (cuda_scope){.api = api, .capture_mode = CUDA_CAPTURE_MODE_RELAXED};
    const ckptd_code code =
        CUDA_CALL(api, error, cudaThreadExchangeStreamCaptureMode, &scope->capture_mode);
    if (code != CKPTD_OK) {
        (void)api->cuCtxPopCurrent_v2(&context);
    }
    return code;
}

void cuda_scope_leave(cuda_scope *scope)
{
    const cuda_api *api = scope->api;
    cuda_context context = NULL;
    cuda_forget(api, api->cudaThreadExchangeStreamCaptureMode(&scope->capture_mode));
    (void)api->cuCtxPopCurrent_v2(&context);
}

bool cuda_scope_try(cuda_scope *scope, int device)
{
    ckptd_error ignored;
    return cuda_scope_enter(scope, device, &ignored) == CKPTD_OK;
}

void cuda_release_event(int device, cuda_event event)
{
    cuda_scope scope;
    if (event != NULL && cuda_scope_try(&scope, device)) {
        cuda_forget(scope.api, scope.api->cudaEventDestroy(event));
        cuda_scope_leave(&scope);
    }
}

void cuda_release_stream(int device, cuda_stream stream)
{
    cuda_scope scope;
    if (stream != NULL && cuda_scope_try(&scope, device)) {
        cuda_forget(scope.api, scope.api->cudaStreamDestroy(stream));
        cuda_scope_leave(&scope);
    }
}

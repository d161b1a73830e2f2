#include "client/lib/cuda/caller_streams.h"

#include <stdlib.h>

#include "client/lib/cuda/device_guard.h"
#include "common/util/error.h"
#include "common/util/size.h"

static ckptd_code check_stream(int device, cuda_stream stream, ckptd_error *error)
{
    cuda_device_guard guard;
    TRY(cuda_device_guard_enter(&guard, device, error));
    unsigned capture = CUDA_CAPTURE_NONE;
    const cuda_status status = guard.api->cudaStreamIsCapturing(stream, &capture);
    ckptd_code code = cuda_check(guard.api, status, "cudaStreamIsCapturing", error);
    if (status == CUDA_CAPTURE_IMPLICIT || (status == CUDA_OK && capture != CUDA_CAPTURE_NONE)) {
        code = error_set(error, CKPTD_ERR_INVALID,
                         "its stream is capturing a CUDA graph; end the capture first");
    }
    cuda_device_guard_leave(&guard);
    return code;
}

ckptd_code cuda_caller_streams_add(cuda_caller_streams *callers, const char *name, int device,
                                   void *stream, ckptd_error *error)
{
    for (size_t i = callers->count; i-- > 0;) {
        if (callers->items[i].device == device && callers->items[i].stream == stream) {
            return CKPTD_OK;
        }
    }
    if (check_stream(device, stream, error) != CKPTD_OK) {
        return error_prefix(error, "tensor '%s'", name);
    }
    cuda_caller_stream *items = reallocarray(callers->items, callers->count + 1, sizeof *items);
    if (items == NULL) {
        return error_no_memory(error);
    }
    items[callers->count++] =
        (cuda_caller_stream){.device = device, .stream = stream, .name = name};
    callers->items = items;
    return CKPTD_OK;
}

void cuda_caller_streams_free(cuda_caller_streams *callers)
{
    free(callers->items);
    *callers = (cuda_caller_streams){0};
}

ckptd_code cuda_check_memory(const cuda_api *api, const char *name, int device, const void *memory,
                             ckptd_error *error)
{
    /* This query needs no context, and leaves zeros for memory that CUDA does not know. */
    unsigned type = 0;
    unsigned managed = 0;
    int owner = 0;
    unsigned keys[] = {CUDA_POINTER_MEMORY_TYPE, CUDA_POINTER_IS_MANAGED, CUDA_POINTER_DEVICE};
    void *values[] = {&type, &managed, &owner};
    if (CUDA_CALL(api, error, cuPointerGetAttributes, COUNT_OF(keys), keys, values,
                  (uintptr_t)memory) != CKPTD_OK) {
        return error_prefix(error, "tensor '%s'", name);
    }
    if (managed) {
        return CKPTD_OK;
    }
    if (type != CUDA_MEMORY_DEVICE) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "tensor '%s' is marked CKPTD_CUDA, but %p is not device memory", name,
                         memory);
    }
    if (owner != device) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "tensor '%s' names CUDA device %d, but its memory is on device %d", name,
                         device, owner);
    }
    return CKPTD_OK;
}

#include "client/lib/cuda/pins.h"

#include <stdlib.h>

#include "client/lib/cuda/device_guard.h"
#include "common/util/error.h"
#include "common/util/text.h"

struct cuda_pins {
    char *base;
    uint64_t pinned_bytes;
    int device; /* whose context owns the registrations; every device can use them */
    cuda_progress *progress;
    void *user;
};

static bool report_progress(const cuda_pins *pins)
{
    return pins->progress == NULL || pins->progress(pins->user);
}

static ckptd_code pin_windows(cuda_pins *pins, uint64_t size_bytes, ckptd_error *error)
{
    cuda_device_guard guard;
    TRY(cuda_device_guard_enter(&guard, pins->device, error));
    ckptd_code code = CKPTD_OK;
    while (code == CKPTD_OK && pins->pinned_bytes < size_bytes) {
        const uint64_t window_bytes = size_min(size_bytes - pins->pinned_bytes, CUDA_WINDOW_BYTES);
        code = CUDA_CALL(guard.api, error, cudaHostRegister, pins->base + pins->pinned_bytes,
                         window_bytes, CUDA_REGISTER_PORTABLE);
        if (code != CKPTD_OK) {
            break;
        }
        pins->pinned_bytes += window_bytes;
        if (!report_progress(pins)) {
            code = error_set(error, CKPTD_ERR_CLOSED, "the run was closed");
        }
    }
    cuda_device_guard_leave(&guard);
    return code;
}

ckptd_code cuda_pin(void *base, uint64_t size_bytes, int device, cuda_pins **pins,
                    ckptd_error *error)
{
    return cuda_pin_reporting(base, size_bytes, device, NULL, NULL, pins, error);
}

ckptd_code cuda_pin_reporting(void *base, uint64_t size_bytes, int device, cuda_progress *progress,
                              void *user, cuda_pins **pins, ckptd_error *error)
{
    *pins = NULL;
    cuda_pins *made = malloc(sizeof *made);
    if (made == NULL) {
        return error_no_memory(error);
    }
    *made = (cuda_pins){.base = base, .device = device, .progress = progress, .user = user};
    if (pin_windows(made, size_bytes, error) != CKPTD_OK) {
        cuda_unpin(made);
        return error_prefix(error, "pinning %s for CUDA device %d", text_size(size_bytes).text,
                            device);
    }
    *pins = made;
    return CKPTD_OK;
}

void cuda_unpin(cuda_pins *pins)
{
    cuda_device_guard guard;
    if (pins != NULL && pins->pinned_bytes > 0 && cuda_device_guard_try(&guard, pins->device)) {
        for (uint64_t offset = 0; offset < pins->pinned_bytes; offset += CUDA_WINDOW_BYTES) {
            cuda_forget(guard.api, guard.api->cudaHostUnregister(pins->base + offset));
            (void)report_progress(pins);
        }
        cuda_device_guard_leave(&guard);
    }
    free(pins);
}

uint64_t cuda_pins_span(const cuda_pins *pins, const void *host, uint64_t size_bytes)
{
    if (pins == NULL) {
        return size_bytes;
    }
    const uint64_t offset = (uintptr_t)host - (uintptr_t)pins->base;
    return size_min(size_bytes, CUDA_WINDOW_BYTES - offset % CUDA_WINDOW_BYTES);
}

void cuda_pins_abandon(cuda_pins *pins)
{
    free(pins);
}

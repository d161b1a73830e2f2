/* A lane fills one buffer while the device reads its other one. Small requests share a buffer, so
 * a state of many small tensors does not wait for the device once per tensor.
 *
 * When something fails:
 * - A buffer cannot be pinned. It is used unpinned.
 * - A caller's stream is stuck. The wait for it times out before anything is written.
 * - A copy fails or is stuck. The device may still read the buffers, so they are never freed. */
#include "client/lib/cuda/upload.h"

#include <assert.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "client/lib/cuda/caller_streams.h"
#include "client/lib/cuda/device_guard.h"
#include "client/lib/cuda/pins.h"
#include "common/util/clock.h"
#include "common/util/error.h"

enum { LANE_BUFFERS = 2, ALIGN_BYTES = 64, FIRST_PAUSE_NS = 20000 };

typedef struct upload_buffer {
    char *base; /* mapped on first use */
    cuda_pins *pins;
    cuda_event sent[CUDA_MAX_DEVICES]; /* recorded after the latest copy out of this buffer */
} upload_buffer;

typedef struct upload_lane {
    upload_buffer buffers[LANE_BUFFERS];
    unsigned current;
    size_t used_bytes; /* of the current buffer */
} upload_lane;

struct cuda_upload {
    cuda_stream streams[CUDA_MAX_DEVICES];
    int pin_device;
    size_t buffer_bytes;
    uint64_t timeout_ms;
    atomic_bool timed_out; /* later waits then fail at once */
    unsigned lane_count;
    upload_lane lanes[];
};

/* It polls, since CUDA has no wait with a time limit. Call it under a guard for the event's
 * device. */
static ckptd_code await(cuda_upload *upload, const cuda_api *api, cuda_event event,
                        const char *awaited, ckptd_error *error)
{
    const uint64_t start_ms = clock_ms();
    for (uint64_t pause_ns = FIRST_PAUSE_NS;; pause_ns = size_min(2 * pause_ns, NS_PER_MS)) {
        const cuda_status status = cuda_forget(api, api->cudaEventQuery(event));
        if (status != CUDA_NOT_READY) {
            return cuda_check(api, status, "cudaEventQuery", error);
        }
        if (upload->timed_out || clock_ms() - start_ms >= upload->timeout_ms) {
            upload->timed_out = true;
            return error_set(error, CKPTD_ERR_TIMEOUT, "waited %g s for %s",
                             (double)upload->timeout_ms / 1000, awaited);
        }
        const struct timespec pause = clock_timespec(pause_ns);
        nanosleep(&pause, NULL);
    }
}

static ckptd_code on_device(ckptd_code code, int device, ckptd_error *error)
{
    return code == CKPTD_OK ? code : error_prefix(error, "copying to CUDA device %d", device);
}

/* Leaves *event NULL if it cannot be made. */
static ckptd_code record(const cuda_api *api, cuda_event *event, cuda_stream stream,
                         ckptd_error *error)
{
    if (*event == NULL) {
        cuda_event made = NULL;
        TRY(CUDA_CALL(api, error, cudaEventCreateWithFlags, &made, CUDA_EVENT_NO_TIMING));
        *event = made;
    }
    return CUDA_CALL(api, error, cudaEventRecord, *event, stream);
}

static ckptd_code await_stream(cuda_upload *upload, int device, cuda_stream stream,
                               const char *awaited, ckptd_error *error)
{
    cuda_device_guard guard;
    TRY(cuda_device_guard_enter(&guard, device, error));
    cuda_event event = NULL;
    ckptd_code code = record(guard.api, &event, stream, error);
    if (code == CKPTD_OK) {
        code = await(upload, guard.api, event, awaited, error);
    }
    cuda_device_guard_leave(&guard);
    cuda_release_event(device, event);
    return code;
}

static ckptd_code open_stream(cuda_upload *upload, int device, ckptd_error *error)
{
    cuda_device_guard guard;
    TRY(cuda_device_guard_enter(&guard, device, error));
    cuda_stream stream = NULL;
    const ckptd_code code =
        CUDA_CALL(guard.api, error, cudaStreamCreateWithFlags, &stream, CUDA_STREAM_NON_BLOCKING);
    cuda_device_guard_leave(&guard);
    upload->streams[device] = code == CKPTD_OK ? stream : NULL;
    upload->pin_device = device;
    return code;
}

/* The host waits for the caller's work, where our stream could have. So a stream that is stuck
 * fails the restore with nothing written, and leaves no copy queued to land at some later time. */
static ckptd_code follow_caller(cuda_upload *upload, const cuda_caller_stream *caller,
                                ckptd_error *error)
{
    if (await_stream(upload, caller->device, caller->stream, "the work queued on its stream",
                     error) != CKPTD_OK) {
        return error_prefix(error, "tensor '%s'", caller->name);
    }
    if (upload->streams[caller->device] != NULL) {
        return CKPTD_OK;
    }
    return open_stream(upload, caller->device, error);
}

static ckptd_code find_caller_streams(const ckptd_tensor *tensors, size_t count,
                                      cuda_caller_streams *callers, ckptd_error *error)
{
    const cuda_api *api = NULL;
    for (size_t i = 0; i < count; i++) {
        const ckptd_tensor *tensor = &tensors[i];
        if (tensor->memory != CKPTD_CUDA) {
            continue;
        }
        if (api == NULL) {
            TRY(cuda_runtime_get(&api, error));
        }
        TRY(cuda_caller_streams_add(callers, tensor->name, tensor->device, tensor->stream, error));
        if (tensor->size_bytes > 0) {
            TRY(cuda_check_memory(api, tensor->name, tensor->device, tensor->data, error));
        }
    }
    return CKPTD_OK;
}

static void buffer_release(upload_buffer *buffer, size_t size_bytes, bool in_use)
{
    for (int device = 0; device < CUDA_MAX_DEVICES; device++) {
        cuda_release_event(device, buffer->sent[device]);
    }
    if (in_use) {
        cuda_pins_abandon(buffer->pins);
    } else if (buffer->base != NULL) {
        cuda_unpin(buffer->pins);
        munmap(buffer->base, size_bytes);
    }
}

/* Buffers that a stuck device may still read stay mapped and pinned for good. */
static void upload_free(cuda_upload *upload, bool in_use)
{
    for (unsigned lane = 0; lane < upload->lane_count; lane++) {
        for (unsigned i = 0; i < LANE_BUFFERS; i++) {
            buffer_release(&upload->lanes[lane].buffers[i], upload->buffer_bytes, in_use);
        }
    }
    for (int device = 0; device < CUDA_MAX_DEVICES; device++) {
        cuda_release_stream(device, upload->streams[device]);
    }
    free(upload);
}

ckptd_code cuda_upload_begin(const ckptd_tensor *tensors, size_t count, unsigned lanes,
                             size_t buffer_bytes, uint64_t timeout_ms, cuda_upload **upload,
                             ckptd_error *error)
{
    *upload = NULL;
    cuda_upload *made = calloc(1, sizeof *made + lanes * sizeof made->lanes[0]);
    if (made == NULL) {
        return error_no_memory(error);
    }
    made->buffer_bytes = size_round_up(size_max(buffer_bytes, 1), 64 * KIB);
    made->timeout_ms = timeout_ms;
    made->lane_count = lanes;
    made->pin_device = -1;

    cuda_caller_streams callers = {0};
    ckptd_code code = find_caller_streams(tensors, count, &callers, error);
    for (size_t i = 0; code == CKPTD_OK && i < callers.count; i++) {
        code = on_device(follow_caller(made, &callers.items[i], error), callers.items[i].device,
                         error);
    }
    cuda_caller_streams_free(&callers);
    if (code != CKPTD_OK) {
        upload_free(made, false);
        return code;
    }
    *upload = made;
    return CKPTD_OK;
}

static ckptd_code buffer_map(const cuda_upload *upload, upload_buffer *buffer, ckptd_error *error)
{
    void *base = mmap(NULL, upload->buffer_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (base == MAP_FAILED) {
        return error_errno(error, errno, "mapping a buffer for copies to the device");
    }
    (void)madvise(base, upload->buffer_bytes, MADV_DONTFORK);
    buffer->base = base;
    if (upload->pin_device >= 0) {
        ckptd_error ignored; /* an unpinned buffer is only slower */
        (void)cuda_pin(base, upload->buffer_bytes, upload->pin_device, &buffer->pins, &ignored);
    }
    return CKPTD_OK;
}

static ckptd_code buffer_await(cuda_upload *upload, const upload_buffer *buffer, ckptd_error *error)
{
    for (int device = 0; device < CUDA_MAX_DEVICES; device++) {
        if (buffer->sent[device] != NULL) {
            cuda_device_guard guard;
            TRY(on_device(cuda_device_guard_enter(&guard, device, error), device, error));
            const ckptd_code code = await(upload, guard.api, buffer->sent[device], "a copy", error);
            cuda_device_guard_leave(&guard);
            TRY(on_device(code, device, error));
        }
    }
    return CKPTD_OK;
}

ckptd_code cuda_upload_buffer(cuda_upload *upload, unsigned lane, size_t size_bytes, void **buffer,
                              ckptd_error *error)
{
    assert(lane < upload->lane_count && size_bytes <= upload->buffer_bytes);
    upload_lane *own = &upload->lanes[lane];
    if (!size_fits(own->used_bytes, size_bytes, upload->buffer_bytes)) {
        const unsigned next = (own->current + 1) % LANE_BUFFERS;
        TRY(buffer_await(upload, &own->buffers[next], error));
        own->current = next;
        own->used_bytes = 0;
    }
    upload_buffer *current = &own->buffers[own->current];
    if (current->base == NULL) {
        TRY(buffer_map(upload, current, error));
    }
    *buffer = current->base + own->used_bytes;
    own->used_bytes += size_round_up(size_bytes, ALIGN_BYTES);
    return CKPTD_OK;
}

ckptd_code cuda_upload_send(cuda_upload *upload, unsigned lane, int device, void *target,
                            const void *source, size_t size_bytes, ckptd_error *error)
{
    assert(lane < upload->lane_count);
    upload_buffer *buffer = &upload->lanes[lane].buffers[upload->lanes[lane].current];
    cuda_device_guard guard;
    TRY(on_device(cuda_device_guard_enter(&guard, device, error), device, error));
    cuda_stream stream = upload->streams[device];
    assert(stream != NULL);
    ckptd_code code = CKPTD_OK;
    for (size_t offset = 0; code == CKPTD_OK && offset < size_bytes;) {
        const char *from = (const char *)source + offset;
        const size_t piece_bytes = cuda_pins_span(buffer->pins, from, size_bytes - offset);
        code = CUDA_CALL(guard.api, error, cudaMemcpyAsync, (char *)target + offset, from,
                         piece_bytes, CUDA_COPY_TO_DEVICE, stream);
        offset += piece_bytes;
    }
    if (code == CKPTD_OK) {
        code = record(guard.api, &buffer->sent[device], stream, error);
    }
    cuda_device_guard_leave(&guard);
    return on_device(code, device, error);
}

/* The streams hold every copy, even one whose event could not be recorded. */
static ckptd_code drain(cuda_upload *upload, int device, ckptd_error *error)
{
    const ckptd_code code = await_stream(upload, device, upload->streams[device],
                                         "the last copies, which may still land later", error);
    return on_device(code, device, error);
}

ckptd_code cuda_upload_end(cuda_upload *upload, ckptd_error *error)
{
    ckptd_code code = CKPTD_OK;
    for (int device = 0; device < CUDA_MAX_DEVICES; device++) {
        ckptd_error cause;
        if (upload->streams[device] != NULL && drain(upload, device, &cause) != CKPTD_OK &&
            code == CKPTD_OK) {
            *error = cause;
            code = error_code(error);
        }
    }
    upload_free(upload, code != CKPTD_OK);
    return code;
}

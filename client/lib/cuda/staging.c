/* On each device:
 *
 *   caller's streams   ... work ... record(ready)                      wait(done) ... work ...
 *   side stream                     wait(ready)  copies  record(done)
 *   library's thread                                                   synchronize(done)
 *
 * When something fails:
 * - Queueing fails part of the way. Earlier copies may be running, so there is a batch all the
 *   same. If its event could not be recorded, finishing waits for the whole side stream.
 * - One device fails. The others still write to the slot, so finishing waits for every one, and
 *   returns the first failure. */
#include "client/lib/cuda/staging.h"

#include <stdlib.h>

#include "client/lib/cuda/caller_streams.h"
#include "client/lib/cuda/device_guard.h"
#include "common/util/error.h"

typedef struct side_stream {
    cuda_stream stream;
    cuda_event ready; /* reusable at once: a wait takes the recording that it finds */
} side_stream;

struct cuda_stager {
    const cuda_api *api;
    side_stream sides[CUDA_MAX_DEVICES];
};

/* Unless starting failed, it owns all that finishing needs, so the stager may be in use or freed
 * meanwhile. */
struct cuda_batch {
    cuda_event done[CUDA_MAX_DEVICES];
    /* Where `done` could not be recorded, and would count as complete, the stream itself. */
    cuda_stream unmarked[CUDA_MAX_DEVICES];
};

/* What one call works from. Without caller streams, no stream is waited for or held. */
typedef struct stage_work {
    const cuda_api *api;
    const cuda_pins *pins;
    const cuda_copy *copies;
    size_t count;
    cuda_caller_streams callers;
} stage_work;

ckptd_code cuda_stager_create(cuda_stager **stager, ckptd_error *error)
{
    const cuda_api *api = NULL;
    *stager = NULL;
    TRY(cuda_runtime_get(&api, error));
    *stager = calloc(1, sizeof **stager);
    if (*stager == NULL) {
        return error_no_memory(error);
    }
    (*stager)->api = api;
    return CKPTD_OK;
}

void cuda_stager_free(cuda_stager *stager)
{
    for (int device = 0; stager != NULL && device < CUDA_MAX_DEVICES; device++) {
        cuda_release_event(device, stager->sides[device].ready);
        cuda_release_stream(device, stager->sides[device].stream);
    }
    free(stager);
}

static ckptd_code find_caller_streams(const cuda_copy *copies, size_t count,
                                      cuda_caller_streams *callers, ckptd_error *error)
{
    for (size_t i = 0; i < count; i++) {
        TRY(cuda_caller_streams_add(callers, copies[i].name, copies[i].device, copies[i].stream,
                                    error));
    }
    return CKPTD_OK;
}

ckptd_code cuda_stage_check(cuda_stager *stager, const cuda_copy *copies, size_t count,
                            ckptd_error *error)
{
    cuda_caller_streams callers = {0};
    ckptd_code code = find_caller_streams(copies, count, &callers, error);
    cuda_caller_streams_free(&callers);
    for (size_t i = 0; i < count && code == CKPTD_OK; i++) {
        if (copies[i].size_bytes > 0 && copies[i].source != NULL) {
            code = cuda_check_memory(stager->api, copies[i].name, copies[i].device,
                                     copies[i].source, error);
        }
    }
    return code;
}

static ckptd_code side_open(const cuda_api *api, side_stream *own, ckptd_error *error)
{
    if (own->stream == NULL) {
        cuda_stream stream = NULL;
        TRY(CUDA_CALL(api, error, cudaStreamCreateWithFlags, &stream, CUDA_STREAM_NON_BLOCKING));
        own->stream = stream;
    }
    if (own->ready == NULL) {
        cuda_event event = NULL;
        TRY(CUDA_CALL(api, error, cudaEventCreateWithFlags, &event, CUDA_EVENT_NO_TIMING));
        own->ready = event;
    }
    return CKPTD_OK;
}

static ckptd_code follow_callers(const stage_work *work, int device, const side_stream *own,
                                 ckptd_error *error)
{
    const cuda_api *api = work->api;
    for (size_t i = 0; i < work->callers.count; i++) {
        const cuda_caller_stream *caller = &work->callers.items[i];
        if (caller->device == device &&
            (CUDA_CALL(api, error, cudaEventRecord, own->ready, caller->stream) != CKPTD_OK ||
             CUDA_CALL(api, error, cudaStreamWaitEvent, own->stream, own->ready, 0) != CKPTD_OK)) {
            return error_prefix(error, "tensor '%s'", caller->name);
        }
    }
    return CKPTD_OK;
}

static ckptd_code queue_copy(const stage_work *work, const cuda_copy *copy, cuda_stream stream,
                             ckptd_error *error)
{
    for (uint64_t offset = 0; offset < copy->size_bytes;) {
        char *target = (char *)copy->target + offset;
        const uint64_t piece_bytes = cuda_pins_span(work->pins, target, copy->size_bytes - offset);
        if (CUDA_CALL(work->api, error, cudaMemcpyAsync, target,
                      (const char *)copy->source + offset, piece_bytes, CUDA_COPY_TO_HOST,
                      stream) != CKPTD_OK) {
            return error_prefix(error, "tensor '%s'", copy->name);
        }
        offset += piece_bytes;
    }
    return CKPTD_OK;
}

static ckptd_code hold_callers(const stage_work *work, int device, cuda_event done,
                               ckptd_error *error)
{
    for (size_t i = 0; i < work->callers.count; i++) {
        const cuda_caller_stream *caller = &work->callers.items[i];
        if (caller->device == device) {
            TRY(CUDA_CALL(work->api, error, cudaStreamWaitEvent, caller->stream, done, 0));
        }
    }
    return CKPTD_OK;
}

static ckptd_code queue_copies(const stage_work *work, int device, cuda_stream stream,
                               ckptd_error *error)
{
    for (size_t i = 0; i < work->count; i++) {
        if (work->copies[i].device == device) {
            TRY(queue_copy(work, &work->copies[i], stream, error));
        }
    }
    return CKPTD_OK;
}

/* With no batch, it only has the side stream follow the caller's. */
static ckptd_code queue_device(const stage_work *work, int device, side_stream *own,
                               cuda_batch *batch, ckptd_error *error)
{
    TRY(side_open(work->api, own, error));
    TRY(follow_callers(work, device, own, error));
    if (batch == NULL) {
        return CKPTD_OK;
    }
    cuda_event done = NULL;
    TRY(CUDA_CALL(work->api, error, cudaEventCreateWithFlags, &done,
                  CUDA_EVENT_BLOCKING_SYNC | CUDA_EVENT_NO_TIMING));
    batch->done[device] = done;
    batch->unmarked[device] = own->stream;
    TRY(queue_copies(work, device, own->stream, error));
    TRY(CUDA_CALL(work->api, error, cudaEventRecord, done, own->stream));
    batch->unmarked[device] = NULL;
    return hold_callers(work, device, done, error);
}

static ckptd_code start_device(const stage_work *work, int device, side_stream *own,
                               cuda_batch *batch, ckptd_error *error)
{
    cuda_device_guard guard;
    ckptd_code code = cuda_device_guard_enter(&guard, device, error);
    if (code == CKPTD_OK) {
        code = queue_device(work, device, own, batch, error);
        cuda_device_guard_leave(&guard);
    }
    if (code != CKPTD_OK) {
        return error_prefix(error, "copying from CUDA device %d", device);
    }
    return CKPTD_OK;
}

static ckptd_code start_devices(cuda_stager *stager, const stage_work *work, cuda_batch *batch,
                                ckptd_error *error)
{
    bool started[CUDA_MAX_DEVICES] = {false};
    for (size_t i = 0; i < work->count; i++) {
        const int device = work->copies[i].device;
        if (!started[device]) {
            started[device] = true;
            TRY(start_device(work, device, &stager->sides[device], batch, error));
        }
    }
    return CKPTD_OK;
}

ckptd_code cuda_stage_start(cuda_stager *stager, const cuda_pins *pins, const cuda_copy *copies,
                            size_t count, cuda_batch **batch, ckptd_error *error)
{
    *batch = NULL;
    stage_work work = {.api = stager->api, .pins = pins, .copies = copies, .count = count};
    ckptd_code code = find_caller_streams(copies, count, &work.callers, error);
    if (code != CKPTD_OK) {
        goto free_callers;
    }
    *batch = calloc(1, sizeof **batch);
    if (*batch == NULL) {
        code = error_no_memory(error);
        goto free_callers;
    }
    code = start_devices(stager, &work, *batch, error);
free_callers:
    cuda_caller_streams_free(&work.callers);
    return code;
}

ckptd_code cuda_stage_follow(cuda_stager *stager, const cuda_copy *copies, size_t count,
                             ckptd_error *error)
{
    stage_work work = {.api = stager->api, .copies = copies, .count = count};
    ckptd_code code = find_caller_streams(copies, count, &work.callers, error);
    if (code == CKPTD_OK) {
        code = start_devices(stager, &work, NULL, error);
    }
    cuda_caller_streams_free(&work.callers);
    return code;
}

ckptd_code cuda_stage_run(cuda_stager *stager, const cuda_pins *pins, const cuda_copy *copies,
                          size_t count, ckptd_error *error)
{
    const stage_work work = {.api = stager->api, .pins = pins, .copies = copies, .count = count};
    cuda_batch *batch = calloc(1, sizeof *batch);
    if (batch == NULL) {
        return error_no_memory(error);
    }
    if (start_devices(stager, &work, batch, error) == CKPTD_OK) {
        return cuda_stage_finish(batch, error);
    }
    ckptd_error ignored;
    (void)cuda_stage_finish(batch, &ignored);
    return error_code(error);
}

static ckptd_code finish_device(const cuda_batch *batch, int device, ckptd_error *error)
{
    cuda_event done = batch->done[device];
    cuda_stream unmarked = batch->unmarked[device];
    cuda_device_guard guard;
    TRY(cuda_device_guard_enter(&guard, device, error));
    const ckptd_code code = unmarked != NULL
                                ? CUDA_CALL(guard.api, error, cudaStreamSynchronize, unmarked)
                                : CUDA_CALL(guard.api, error, cudaEventSynchronize, done);
    cuda_forget(guard.api, guard.api->cudaEventDestroy(done));
    cuda_device_guard_leave(&guard);
    return code;
}

ckptd_code cuda_stage_finish(cuda_batch *batch, ckptd_error *error)
{
    ckptd_code code = CKPTD_OK;
    for (int device = 0; device < CUDA_MAX_DEVICES; device++) {
        ckptd_error cause;
        if (batch->done[device] != NULL && finish_device(batch, device, &cause) != CKPTD_OK &&
            code == CKPTD_OK) {
            code = error_set(error, cause.code, "copying from CUDA device %d: %s", device,
                             cause.message);
        }
    }
    free(batch);
    return code;
}

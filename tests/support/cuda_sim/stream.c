/* The runtime's calls on streams, events and graph capture. Only non-blocking streams exist, and
 * a captured graph cannot be launched. */
#include <stdlib.h>

#include "tests/support/cuda_sim/state.h"

enum { QUERIES_TO_FORCE = 3 };

struct CUevent_st {
    int device;
    bool blocking;
    unsigned queries;
    sim_point point; /* zero until recorded, and so complete */
};

static cuda_stream find(cuda_stream handle)
{
    return sim_stream_find(sim_current_device(), handle);
}

static cuda_status create_stream(cuda_stream *stream)
{
    *stream = sim_stream_new(sim_current_device(), true);
    sim.counts[CUDA_SIM_SIDE_STREAMS]++;
    return CUDA_OK;
}

cuda_status cudaStreamCreateWithFlags(cuda_stream *stream, unsigned flags)
{
    sim_require(flags == CUDA_STREAM_NON_BLOCKING, "side streams are non-blocking");
    SIM_CALL(SIM_IN_CONTEXT, create_stream(stream));
}

static cuda_status destroy_stream(cuda_stream stream)
{
    sim_require(stream != NULL && stream->side, "a stream is destroyed once, by its maker");
    stream->destroyed = true;
    sim.counts[CUDA_SIM_SIDE_STREAMS]--;
    return CUDA_OK;
}

cuda_status cudaStreamDestroy(cuda_stream handle)
{
    SIM_CALL(SIM_IN_CONTEXT, destroy_stream(find(handle)));
}

/* For the calls that would drag other streams into a capture, or that a capture forbids. */
static cuda_status usable(cuda_stream stream)
{
    if (stream == NULL) {
        return CUDA_BAD_HANDLE;
    }
    sim.capture_breaks += stream->capturing;
    return stream->capturing ? SIM_CAPTURE_UNSUPPORTED : CUDA_OK;
}

static cuda_status await_stream(cuda_stream stream)
{
    const cuda_status status = usable(stream);
    return status != CUDA_OK ? status : sim_await(sim_end_of(stream), stream->device);
}

cuda_status cudaStreamSynchronize(cuda_stream handle)
{
    SIM_CALL(SIM_UNSAFE, await_stream(find(handle)));
}

static cuda_status queue_wait(cuda_stream stream, cuda_event event)
{
    const cuda_status status = usable(stream);
    if (status == CUDA_OK &&
        !(sim.dropped_waits & (stream->side ? CUDA_SIM_SIDE_WAITS : CUDA_SIM_TRAINER_WAITS))) {
        sim_queue(stream, (sim_op){.kind = SIM_WAIT, .awaited = event->point});
    }
    return status;
}

cuda_status cudaStreamWaitEvent(cuda_stream handle, cuda_event event, unsigned flags)
{
    SIM_CALL(SIM_IN_CONTEXT, flags == 0 ? queue_wait(find(handle), event) : SIM_INVALID_VALUE);
}

void cuda_sim_drop_waits(unsigned which)
{
    sim_lock();
    sim.dropped_waits = which;
    sim_unlock();
}

static cuda_status queue_copy(void *target, const void *source, size_t size_bytes, unsigned kind,
                              cuda_stream stream)
{
    const bool to_host = kind == CUDA_COPY_TO_HOST;
    char *bytes = sim_device_bytes(to_host ? source : target, size_bytes);
    bool pinned = false;
    if (bytes == NULL || (!to_host && kind != CUDA_COPY_TO_DEVICE) ||
        sim_host_range(to_host ? target : source, size_bytes, &pinned) != CUDA_OK) {
        return SIM_INVALID_VALUE;
    }
    const cuda_status status = usable(stream);
    if (status != CUDA_OK) {
        return status;
    }
    sim.counts[pinned ? CUDA_SIM_PINNED_COPIES : CUDA_SIM_PAGEABLE_COPIES]++;
    sim_queue(stream, (sim_op){.kind = SIM_COPY,
                               .to_host = to_host,
                               .target = to_host ? target : bytes,
                               .source = to_host ? bytes : source,
                               .size_bytes = size_bytes});
    return to_host && !pinned ? sim_await(sim_end_of(stream), stream->device) : CUDA_OK;
}

cuda_status cudaMemcpyAsync(void *target, const void *source, size_t size_bytes, unsigned kind,
                            cuda_stream handle)
{
    SIM_CALL(SIM_IN_CONTEXT, queue_copy(target, source, size_bytes, kind, find(handle)));
}

static cuda_status queue_fill(void *target, int value, size_t size_bytes, cuda_stream stream)
{
    char *bytes = sim_device_bytes(target, size_bytes);
    if (bytes == NULL || stream == NULL) {
        return bytes == NULL ? SIM_INVALID_VALUE : CUDA_BAD_HANDLE;
    }
    if (!stream->capturing) {
        sim_queue(
            stream,
            (sim_op){.kind = SIM_FILL, .target = bytes, .size_bytes = size_bytes, .value = value});
    }
    return CUDA_OK;
}

cuda_status cudaMemsetAsync(void *target, int value, size_t size_bytes, cuda_stream handle)
{
    SIM_CALL(SIM_IN_CONTEXT, queue_fill(target, value, size_bytes, find(handle)));
}

typedef struct host_call {
    gpu_host_function function;
    void *user;
} host_call;

static void *run_host_call(void *argument)
{
    const host_call call = *(host_call *)argument;
    free(argument);
    call.function(call.user);
    cuda_sim_hold(false);
    return NULL;
}

/* It runs at once, and holds all the devices until it returns, where CUDA holds one stream. */
static cuda_status queue_host_call(cuda_stream stream, host_call call)
{
    const cuda_status status = usable(stream);
    if (status != CUDA_OK) {
        return status;
    }
    host_call *own = sim_zeroed(sizeof *own);
    *own = call;
    pthread_t thread;
    sim_require(pthread_create(&thread, NULL, run_host_call, own) == 0, "a thread can be started");
    pthread_detach(thread);
    sim_queue(stream, (sim_op){.kind = SIM_WAIT});
    sim.held = true;
    return CUDA_OK;
}

cuda_status cudaLaunchHostFunc(cuda_stream handle, gpu_host_function function, void *user)
{
    SIM_CALL(SIM_IN_CONTEXT, queue_host_call(find(handle), (host_call){function, user}));
}

/* Events that are never destroyed stay reachable here, as they would in a real context. */
static cuda_event events[4096];

static cuda_event *event_slot(cuda_event event)
{
    for (size_t i = 0; i < sizeof events / sizeof(cuda_event); i++) {
        if (events[i] == event) {
            return &events[i];
        }
    }
    sim_abort(event == NULL ? "events are not leaked" : "an event is destroyed once");
}

static cuda_status create_event(cuda_event *event, unsigned flags)
{
    *event = sim_zeroed(sizeof(struct CUevent_st));
    (*event)->device = sim_current_device();
    (*event)->blocking = (flags & CUDA_EVENT_BLOCKING_SYNC) != 0;
    *event_slot(NULL) = *event;
    sim.counts[CUDA_SIM_EVENTS]++;
    return CUDA_OK;
}

cuda_status cudaEventCreateWithFlags(cuda_event *event, unsigned flags)
{
    SIM_CALL(SIM_IN_CONTEXT, create_event(event, flags));
}

static cuda_status destroy_event(cuda_event event)
{
    *event_slot(event) = NULL;
    free(event);
    sim.counts[CUDA_SIM_EVENTS]--;
    return CUDA_OK;
}

cuda_status cudaEventDestroy(cuda_event event)
{
    SIM_CALL(SIM_IN_CONTEXT, event != NULL ? destroy_event(event) : CUDA_BAD_HANDLE);
}

static cuda_status record(cuda_event event, cuda_stream stream)
{
    const cuda_status status = usable(stream);
    if (status != CUDA_OK || stream->device != event->device) {
        return status != CUDA_OK ? status : CUDA_BAD_HANDLE;
    }
    event->point = sim_end_of(stream);
    event->queries = 0;
    return CUDA_OK;
}

cuda_status cudaEventRecord(cuda_event event, cuda_stream handle)
{
    SIM_CALL(SIM_IN_CONTEXT, record(event, find(handle)));
}

static cuda_status query(cuda_event event)
{
    if (!sim_reached(event->point) && (sim.held || ++event->queries < QUERIES_TO_FORCE)) {
        return CUDA_NOT_READY;
    }
    return sim_await(event->point, event->device);
}

cuda_status cudaEventQuery(cuda_event event)
{
    SIM_CALL(SIM_UNSAFE, query(event));
}

cuda_status cudaEventSynchronize(cuda_event event)
{
    sim_require(event->blocking, "a wait does not spin on a core");
    SIM_CALL(SIM_UNSAFE, sim_await(event->point, event->device));
}

static cuda_status report_capture(cuda_stream stream, unsigned *capture)
{
    if (stream == NULL) {
        return CUDA_BAD_HANDLE;
    }
    *capture = stream->capturing;
    return CUDA_OK;
}

cuda_status cudaStreamIsCapturing(cuda_stream handle, unsigned *capture)
{
    SIM_CALL(SIM_IN_CONTEXT, report_capture(find(handle), capture));
}

static cuda_status begin_capture(cuda_stream stream, unsigned mode)
{
    const cuda_status status = usable(stream);
    if (status == CUDA_OK) {
        stream->capturing = true;
        stream->global_capture = mode == GPU_CAPTURE_MODE_GLOBAL;
        stream->breaks_before = sim.capture_breaks;
        sim.global_captures += stream->global_capture;
    }
    return status;
}

cuda_status cudaStreamBeginCapture(cuda_stream handle, unsigned mode)
{
    SIM_CALL(SIM_IN_CONTEXT, begin_capture(find(handle), mode));
}

static cuda_status end_capture(cuda_stream stream, cuda_graph *graph)
{
    if (stream == NULL || !stream->capturing) {
        return CUDA_BAD_HANDLE;
    }
    stream->capturing = false;
    sim.global_captures -= stream->global_capture;
    const bool whole = stream->breaks_before == sim.capture_breaks;
    *graph = whole ? (cuda_graph)stream : NULL;
    return whole ? CUDA_OK : SIM_CAPTURE_INVALIDATED;
}

cuda_status cudaStreamEndCapture(cuda_stream handle, cuda_graph *graph)
{
    SIM_CALL(SIM_IN_CONTEXT, end_capture(find(handle), graph));
}

cuda_status cudaGraphDestroy(cuda_graph graph)
{
    SIM_CALL(SIM_IN_CONTEXT, graph != NULL ? CUDA_OK : SIM_INVALID_VALUE);
}

/* Streams as queues of work that runs only when it is forced. */
#include <stdlib.h>
#include <string.h>

#include "tests/support/cuda_sim/state.h"

enum { LEGACY_HANDLE = 1, PER_THREAD_HANDLE = 2 };

static cuda_stream streams; /* never freed, so that a stale handle is recognised */
static cuda_stream legacy[SIM_MAX_DEVICES];
static _Thread_local cuda_stream per_thread[SIM_MAX_DEVICES];

cuda_stream sim_stream_new(int device, bool side)
{
    cuda_stream stream = sim_zeroed(sizeof(struct CUstream_st));
    *stream = (struct CUstream_st){.next = streams, .device = device, .side = side};
    streams = stream;
    return stream;
}

cuda_stream sim_stream_find(int device, cuda_stream handle)
{
    if ((uintptr_t)handle <= PER_THREAD_HANDLE) {
        cuda_stream *own = (uintptr_t)handle <= LEGACY_HANDLE ? legacy : per_thread;
        if (own[device] == NULL) {
            own[device] = sim_stream_new(device, false);
        }
        return own[device];
    }
    cuda_stream stream = streams;
    while (stream != NULL && (stream != handle || stream->destroyed)) {
        stream = stream->next;
    }
    return stream;
}

void sim_queue(cuda_stream stream, sim_op op)
{
    sim_op *queued = sim_zeroed(sizeof *queued);
    *queued = op;
    *(stream->first == NULL ? &stream->first : &stream->last->next) = queued;
    stream->last = queued;
    stream->queued++;
    sim.counts[CUDA_SIM_QUEUED_COPIES] += op.kind == SIM_COPY;
}

sim_point sim_end_of(cuda_stream stream)
{
    return (sim_point){stream, stream->queued};
}

bool sim_reached(sim_point point)
{
    return point.stream == NULL || point.stream->done >= point.position;
}

static void run_first(cuda_stream stream)
{
    sim_op *op = stream->first;
    sim_require(op != NULL, "only queued work is forced");
    if (op->kind == SIM_FAULT) {
        sim.sticky[stream->device] = CUDA_ILLEGAL_ADDRESS;
    } else if (op->kind != SIM_WAIT && sim.sticky[stream->device] == CUDA_OK) {
        if (op->kind == SIM_FILL) {
            memset(op->target, op->value, op->size_bytes);
        } else {
            memcpy(op->target, op->source, op->size_bytes);
        }
    }
    if (op->kind == SIM_WRITE) {
        free((void *)op->source);
    }
    sim.counts[CUDA_SIM_QUEUED_COPIES] -= op->kind == SIM_COPY;
    stream->first = op->next;
    stream->done++;
    free(op);
}

/* The first thing not yet reached that the work up to `point` waits for; else `point` itself. */
static sim_point first_obstacle(sim_point point)
{
    uint64_t position = point.stream->done;
    for (const sim_op *op = point.stream->first; op != NULL && position < point.position;
         op = op->next, position++) {
        if (op->kind == SIM_WAIT && !sim_reached(op->awaited)) {
            return op->awaited;
        }
    }
    return point;
}

/* Everything that a stream waits for runs before any of its own work does, even work that was
 * queued ahead of the wait. Waits only point back in time, so the descent ends. */
void sim_force(sim_point point)
{
    while (!sim_reached(point)) {
        sim_point free_point = point;
        for (;;) {
            const sim_point next = first_obstacle(free_point);
            if (next.stream == free_point.stream && next.position == free_point.position) {
                break;
            }
            free_point = next;
        }
        while (!sim_reached(free_point)) {
            run_first(free_point.stream);
        }
    }
}

cuda_status sim_await(sim_point point, int device)
{
    while (sim.held && !sim_reached(point)) {
        pthread_cond_wait(&sim.released, &sim.lock);
    }
    sim_force(point);
    return sim.sticky[device];
}

bool sim_queued_within(const void *base, size_t size_bytes)
{
    for (cuda_stream stream = streams; stream != NULL; stream = stream->next) {
        if (sim.sticky[stream->device] != CUDA_OK) {
            continue;
        }
        for (const sim_op *op = stream->first; op != NULL; op = op->next) {
            if ((uintptr_t)op->target - (uintptr_t)base < size_bytes ||
                (uintptr_t)op->source - (uintptr_t)base < size_bytes) {
                return true;
            }
        }
    }
    return false;
}

static cuda_stream trainer_stream(int device, void *handle)
{
    sim_create_context(device);
    cuda_stream stream = sim_stream_find(device, handle);
    sim_require(stream != NULL && stream->device == device, "the stream is the device's");
    return stream;
}

void *cuda_sim_stream(int device)
{
    sim_lock();
    sim_create_context(device);
    cuda_stream stream = sim_stream_new(device, false);
    sim_unlock();
    return stream;
}

void cuda_sim_launch(int device, void *stream, void *target, const void *bytes, size_t size_bytes)
{
    sim_lock();
    const sim_op op = {.kind = SIM_WRITE,
                       .target = sim_device_bytes(target, size_bytes),
                       .source = memcpy(sim_zeroed(size_bytes), bytes, size_bytes),
                       .size_bytes = size_bytes};
    sim_require(op.target != NULL, "a kernel writes device memory");
    sim_queue(trainer_stream(device, stream), op);
    sim_unlock();
}

void cuda_sim_launch_fault(int device, void *stream)
{
    sim_lock();
    sim_queue(trainer_stream(device, stream), (sim_op){.kind = SIM_FAULT});
    sim_unlock();
}

void cuda_sim_sync(int device, void *stream)
{
    sim_lock();
    sim_force(sim_end_of(trainer_stream(device, stream)));
    sim_unlock();
}

/* Runs a stream up to its last copy to the host, and gives the bytes of those. */
static uint64_t clear_engine(cuda_stream stream)
{
    uint64_t size_bytes = 0;
    sim_point last = {stream, stream->done};
    uint64_t position = stream->done;
    for (const sim_op *op = stream->first; op != NULL; op = op->next) {
        position++;
        if (op->to_host) {
            size_bytes += op->size_bytes;
            last.position = position;
        }
    }
    sim_force(last);
    return size_bytes;
}

uint64_t cuda_sim_item(int device, void *stream)
{
    uint64_t ahead_bytes = 0;
    sim_lock();
    cuda_stream own = trainer_stream(device, stream);
    for (cuda_stream other = streams; other != NULL; other = other->next) {
        ahead_bytes += other != own && other->device == device ? clear_engine(other) : 0;
    }
    sim_force(sim_end_of(own));
    pthread_cond_broadcast(&sim.released);
    sim_unlock();
    return ahead_bytes;
}

void cuda_sim_hold(bool held)
{
    sim_lock();
    sim.held = held;
    pthread_cond_broadcast(&sim.released);
    sim_unlock();
}

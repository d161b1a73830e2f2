/* The plan's chunks are cut into spans, each of which is one read of a pack and one task of the
 * pool. A chunk comes from the cache if that has it, and otherwise from its span. It is decoded
 * straight into a host tensor that wants all of it in row-major order, and for any other into a
 * buffer, from which the wanted runs are copied or uploaded. Device tensors in another order come
 * last, as slabs.
 *
 * A request that does not match fails before any tensor is written. After any later failure the
 * tensors are partly written. The upload is always ended, so that no copy outlives the call. */
#include "common/reader/fetch.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/reader/slabs.h"
#include "common/tensor/strided.h"

typedef struct fetch {
    const read_pool_input *from;
    const chunk_cache *cache;
    const device_upload *upload;
    fetch_counters *counters;
    read_plan plan;
    ARRAY(size_t) span_starts; /* positions in the plan; the last item ends them all */
} fetch;

/* Its stored bytes are read only when one of its chunks is not in the cache. */
typedef struct span {
    const chunk_read *first;
    const chunk_read *end;
    bool is_read;
} span;

static uint64_t end_of(const chunk_read *which)
{
    return which->chunk->offset + which->chunk->stored_bytes;
}

static bool is_large(const chunk_read *which)
{
    return which->chunk->stored_bytes > READ_POOL_STEP_BYTES;
}

/* Padding is read along with its neighbours; an unwanted chunk of any real size is not. */
static bool extends_span(const chunk_read *first, const chunk_read *next, uint64_t raw_bytes)
{
    return !is_large(first) && !is_large(next) && next->chunk->pack == first->chunk->pack &&
           next->chunk->offset < end_of(next - 1) + 4 * KIB &&
           end_of(next) - first->chunk->offset <= READ_POOL_BUFFER_BYTES &&
           raw_bytes <= CHUNK_BYTES;
}

static ckptd_code cut_spans(fetch *self, ckptd_error *error)
{
    const chunk_read *first = NULL;
    uint64_t raw_bytes = 0;
    for (size_t i = 0; i < self->plan.count; i++) {
        const chunk_read *next = &self->plan.items[i];
        raw_bytes += next->raw_bytes;
        if (first == NULL || !extends_span(first, next, raw_bytes)) {
            first = next;
            raw_bytes = next->raw_bytes;
            if (!array_push(&self->span_starts, i)) {
                return error_no_memory(error);
            }
        }
    }
    if (!array_push(&self->span_starts, self->plan.count)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

/* Puts the whole of a chunk in `raw`. */
static ckptd_code get_chunk(const fetch *self, read_worker *worker, span *whole,
                            const chunk_read *which, void *raw, ckptd_error *error)
{
    const chunk_cache *cache = self->cache;
    if (cache->copy != NULL && cache->copy(cache->context, which, raw)) {
        atomic_fetch_add(&self->counters->cached_bytes,
                         which->is_scattered ? which->raw_bytes : which->take_bytes);
        return read_worker_count(worker, which, error);
    }
    if (is_large(which)) {
        assert(whole->end - whole->first == 1); /* it overwrites worker->stored */
        return read_worker_read_and_decode(worker, which, raw, error);
    }
    const chunk_place *first = whole->first->chunk;
    assert(which->chunk->pack == first->pack && which->chunk->offset >= first->offset);
    if (!whole->is_read) {
        TRY(read_worker_read(worker, first->pack, first->offset,
                             end_of(whole->end - 1) - first->offset, error));
        whole->is_read = true;
    }
    return read_worker_decode(worker, which,
                              worker->stored + (which->chunk->offset - first->offset), raw, error);
}

static ckptd_code copy_run(const fetch *self, const read_worker *worker, const ckptd_tensor *tensor,
                           char *target, const char *from, size_t size_bytes, ckptd_error *error)
{
    if (tensor->memory == CKPTD_CUDA) {
        return self->upload->send(self->upload->context, worker->number, tensor->device, target,
                                  from, size_bytes, error);
    }
    memcpy(target, from, size_bytes);
    return CKPTD_OK;
}

static ckptd_code copy_runs(const fetch *self, const read_worker *worker, const chunk_read *which,
                            const char *raw, ckptd_error *error)
{
    const ckptd_tensor *tensor = which->tensor;
    if (!which->is_scattered) {
        return copy_run(self, worker, tensor, which->target, raw + which->skip_bytes,
                        which->take_bytes, error);
    }
    const size_t element_bytes = ckptd_dtype_size(tensor->dtype);
    region wanted;
    overlap walk = read_plan_overlap(which, &wanted);
    for (overlap_run run; overlap_next(&walk, &run);) {
        TRY(copy_run(self, worker, tensor, (char *)tensor->data + run.wanted_at * element_bytes,
                     raw + (run.stored_at * element_bytes - which->raw_offset),
                     run.count * element_bytes, error));
    }
    return CKPTD_OK;
}

/* To a host tensor that is not row-major. */
static void copy_reordered(const chunk_read *which, const strided *order, const char *raw)
{
    assert(which->tensor->memory == CKPTD_HOST);
    const size_t element_bytes = order->element_bytes;
    region wanted;
    overlap walk = read_plan_overlap(which, &wanted);
    for (overlap_run run; overlap_next(&walk, &run);) {
        strided_scatter(order, which->tensor->data, run.wanted_at * element_bytes,
                        run.count * element_bytes,
                        raw + (run.stored_at * element_bytes - which->raw_offset));
    }
}

static ckptd_code fetch_chunk(const fetch *self, read_worker *worker, span *whole,
                              const chunk_read *which, ckptd_error *error)
{
    void *raw = worker->scratch;
    strided order;
    if (strided_of(which->tensor, &order)) {
        TRY(get_chunk(self, worker, whole, which, raw, error));
        copy_reordered(which, &order, raw);
        return CKPTD_OK;
    }
    if (which->tensor->memory == CKPTD_CUDA) {
        TRY(self->upload->buffer(self->upload->context, worker->number, which->raw_bytes, &raw,
                                 error));
    } else if (which->take_bytes == which->raw_bytes) {
        return get_chunk(self, worker, whole, which, which->target, error);
    }
    TRY(get_chunk(self, worker, whole, which, raw, error));
    return copy_runs(self, worker, which, raw, error);
}

static ckptd_code fetch_span(void *context, read_worker *worker, size_t number, ckptd_error *error)
{
    const fetch *self = context;
    span whole = {&self->plan.items[self->span_starts.items[number]],
                  &self->plan.items[self->span_starts.items[number + 1]], false};
    for (const chunk_read *each = whole.first; each < whole.end; each++) {
        TRY(fetch_chunk(self, worker, &whole, each, error));
    }
    return CKPTD_OK;
}

static ckptd_code fetch_spans(fetch *self, ckptd_error *error)
{
    const size_t span_count = self->span_starts.count - 1;
    self->counters->wrote_targets |= span_count > 0;
    return read_pool_run(self->from, span_count, self->plan.raw_bytes, fetch_span, self, error);
}

/* NULL if there is none. */
static const ckptd_tensor *find_device_target(const read_plan *plan)
{
    for (size_t i = 0; i < plan->count; i++) {
        if (plan->items[i].tensor->memory == CKPTD_CUDA) {
            return plan->items[i].tensor;
        }
    }
    return NULL;
}

static void drop_slab_chunks(read_plan *plan)
{
    size_t kept = 0;
    for (size_t i = 0; i < plan->count; i++) {
        if (slabs_are_needed(plan->items[i].tensor)) {
            plan->raw_bytes -= plan->items[i].raw_bytes;
        } else {
            plan->items[kept++] = plan->items[i];
        }
    }
    plan->count = kept;
}

static ckptd_code fetch_slabs(void *context, const ckptd_tensor *slabs, size_t count,
                              ckptd_error *error)
{
    const fetch *outer = context;
    return fetch_tensors(outer->from, outer->cache, NULL, slabs, count, outer->counters, error);
}

static ckptd_code fetch_all(fetch *self, const ckptd_tensor *tensors, size_t count,
                            ckptd_error *error)
{
    TRY(read_plan_for_tensors(self->from->index, self->from->checkpoint.location, tensors, count,
                              &self->plan, error));
    const ckptd_tensor *on_device = find_device_target(&self->plan);
    drop_slab_chunks(&self->plan);
    TRY(cut_spans(self, error));
    if (on_device == NULL) {
        return fetch_spans(self, error);
    }
    const device_upload *upload = self->upload;
    if (upload == NULL) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED, FETCH_HOST_ONLY, on_device->name);
    }
    const unsigned lanes = read_pool_size(self->from, self->span_starts.count - 1);
    TRY(upload->begin(upload->context, tensors, count, lanes, CHUNK_BYTES, error));
    ckptd_code code = fetch_spans(self, error);
    if (code == CKPTD_OK) {
        code = slabs_read(tensors, count, fetch_slabs, self, upload, error);
    }
    /* A failed upload outranks damage, since falling back would not help. */
    ckptd_error ending;
    if (upload->end(upload->context, &ending) != CKPTD_OK && code != CKPTD_ERR_CUDA) {
        *error = ending;
        return error_code(error);
    }
    return code;
}

ckptd_code fetch_tensors(const read_pool_input *from, const chunk_cache *cache,
                         const device_upload *upload, const ckptd_tensor *tensors, size_t count,
                         fetch_counters *counters, ckptd_error *error)
{
    fetch self = {.from = from, .cache = cache, .upload = upload, .counters = counters};
    const ckptd_code code = fetch_all(&self, tensors, count, error);
    free(self.span_starts.items);
    free(self.plan.items);
    return code;
}

/* ckptd_reader_read. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/base/abi.h"
#include "client/lib/cuda/upload.h"
#include "client/lib/reader/read_pool.h"
#include "client/lib/reader/slabs.h"
#include "common/tensor/strided.h"

typedef struct fetch {
    piece_list pieces;
    ARRAY(size_t) span_starts; /* a span is the pieces of one read; the last item ends them all */
    cuda_upload *upload;
    _Atomic uint64_t *memory_bytes;
} fetch;

static uint64_t end_of(const piece *which)
{
    return which->chunk->offset + which->chunk->stored_bytes;
}

static bool is_large(const piece *which)
{
    return which->chunk->stored_bytes > HAND_PIECE_BYTES;
}

/* Padding is read along with its neighbours; an unwanted chunk of any real size is not. */
static bool extends_span(const piece *first, const piece *next, uint64_t raw_bytes)
{
    return !is_large(first) && !is_large(next) && next->chunk->pack == first->chunk->pack &&
           next->chunk->offset < end_of(next - 1) + 4 * KIB &&
           end_of(next) - first->chunk->offset <= HAND_READ_BYTES && raw_bytes <= CHUNK_BYTES;
}

static ckptd_code cut_spans(fetch *self, ckptd_error *error)
{
    const piece *first = NULL;
    uint64_t raw_bytes = 0;
    for (size_t i = 0; i < self->pieces.count; i++) {
        const piece *next = &self->pieces.items[i];
        raw_bytes += next->raw_bytes;
        if (first == NULL || !extends_span(first, next, raw_bytes)) {
            first = next;
            raw_bytes = next->raw_bytes;
            if (!array_push(&self->span_starts, i)) {
                return error_no_memory(error);
            }
        }
    }
    return array_push(&self->span_starts, self->pieces.count) ? CKPTD_OK : error_no_memory(error);
}

/* The stored bytes of one span, which are read only when a piece is not to be had from memory. */
typedef struct span {
    const piece *first;
    const piece *end;
    bool is_read;
} span;

static ckptd_code produce(const fetch *self, hand *own, span *whole, const piece *which, void *raw,
                          ckptd_error *error)
{
    const slot_source *memory = &own->reader->memory;
    if (memory->bytes != NULL && slot_source_copy(memory, which, raw)) {
        atomic_fetch_add(self->memory_bytes,
                         which->is_scattered ? which->raw_bytes : which->take_bytes);
        return hand_count(own, which, error);
    }
    if (is_large(which)) {
        return hand_read_and_decode(own, which, raw, error);
    }
    const chunk_place *first = whole->first->chunk;
    if (!whole->is_read) {
        TRY(hand_read(own, first->pack, first->offset, end_of(whole->end - 1) - first->offset,
                      error));
        whole->is_read = true;
    }
    return hand_decode(own, which, own->stored + (which->chunk->offset - first->offset), raw,
                       error);
}

static ckptd_code put(const fetch *self, const hand *own, const ckptd_tensor *tensor, char *target,
                      const char *from, size_t size_bytes, ckptd_error *error)
{
    if (tensor->memory == CKPTD_CUDA) {
        return cuda_upload_send(self->upload, own->number, tensor->device, target, from, size_bytes,
                                error);
    }
    memcpy(target, from, size_bytes);
    return CKPTD_OK;
}

static ckptd_code scatter(const fetch *self, const hand *own, const piece *which, const char *raw,
                          ckptd_error *error)
{
    const ckptd_tensor *tensor = which->tensor;
    const size_t element_bytes = ckptd_dtype_size(tensor->dtype);
    region wanted;
    overlap walk = read_plan_overlap(which, &wanted);
    for (overlap_run run; overlap_next(&walk, &run);) {
        TRY(put(self, own, tensor, (char *)tensor->data + run.wanted_at * element_bytes,
                raw + (run.stored_at * element_bytes - which->raw_offset),
                run.count * element_bytes, error));
    }
    return CKPTD_OK;
}

/* To a host tensor that is not row-major. */
static void reorder(const piece *which, const strided *order, const char *raw)
{
    const size_t element_bytes = order->element_bytes;
    region wanted;
    overlap walk = read_plan_overlap(which, &wanted);
    for (overlap_run run; overlap_next(&walk, &run);) {
        strided_scatter(order, which->tensor->data, run.wanted_at * element_bytes,
                        run.count * element_bytes,
                        raw + (run.stored_at * element_bytes - which->raw_offset));
    }
}

static ckptd_code deliver(const fetch *self, hand *own, span *whole, const piece *which,
                          ckptd_error *error)
{
    void *raw = own->scratch;
    strided order;
    if (strided_of(which->tensor, &order)) {
        TRY(produce(self, own, whole, which, raw, error));
        reorder(which, &order, raw);
        return CKPTD_OK;
    }
    if (which->tensor->memory == CKPTD_CUDA) {
        TRY(cuda_upload_buffer(self->upload, own->number, which->raw_bytes, &raw, error));
    } else if (which->take_bytes == which->raw_bytes) {
        return produce(self, own, whole, which, which->target, error);
    }
    TRY(produce(self, own, whole, which, raw, error));
    return which->is_scattered ? scatter(self, own, which, raw, error)
                               : put(self, own, which->tensor, which->target,
                                     (char *)raw + which->skip_bytes, which->take_bytes, error);
}

static ckptd_code fetch_span(void *context, hand *own, size_t number, ckptd_error *error)
{
    const fetch *self = context;
    span whole = {&self->pieces.items[self->span_starts.items[number]],
                  &self->pieces.items[self->span_starts.items[number + 1]], false};
    for (const piece *each = whole.first; each < whole.end; each++) {
        TRY(deliver(self, own, &whole, each, error));
    }
    return CKPTD_OK;
}

static bool has_device_target(const piece_list *pieces)
{
    for (size_t i = 0; i < pieces->count; i++) {
        if (pieces->items[i].tensor->memory == CKPTD_CUDA) {
            return true;
        }
    }
    return false;
}

static void drop_slab_pieces(piece_list *pieces)
{
    size_t kept = 0;
    for (size_t i = 0; i < pieces->count; i++) {
        if (slabs_are_needed(pieces->items[i].tensor)) {
            pieces->raw_bytes -= pieces->items[i].raw_bytes;
        } else {
            pieces->items[kept++] = pieces->items[i];
        }
    }
    pieces->count = kept;
}

static ckptd_code fetch_all(fetch *self, ckptd_reader *reader, const ckptd_tensor *tensors,
                            size_t count, ckptd_error *error)
{
    TRY(read_plan_for_tensors(&reader->index, reader->checkpoint.path, tensors, count,
                              &self->pieces, error));
    const bool needs_upload = has_device_target(&self->pieces);
    drop_slab_pieces(&self->pieces);
    TRY(cut_spans(self, error));
    const size_t spans = self->span_starts.count - 1;
    if (needs_upload) {
        TRY(cuda_upload_begin(tensors, count, read_pool_size(reader, spans), CHUNK_BYTES,
                              reader->options.timeout_ms, &self->upload, error));
    }
    reader->wrote_targets |= spans > 0;
    ckptd_code code = read_pool_run(reader, spans, self->pieces.raw_bytes, fetch_span, self, error);
    if (code == CKPTD_OK) {
        code = slabs_read(reader, tensors, count, self->upload, error);
    }

    /* A failed upload outranks damage, since falling back would not help. */
    ckptd_error landing;
    if (self->upload != NULL && cuda_upload_end(self->upload, &landing) != CKPTD_OK &&
        code != CKPTD_ERR_CUDA) {
        *error = landing;
        return error_code(error);
    }
    return code;
}

ckptd_code ckptd_reader_read(ckptd_reader *reader, const ckptd_tensor *tensors, size_t count,
                             ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(reader_check(reader, error));
    ckptd_tensor *ours = NULL;
    TRY(abi_import_tensors(tensors, count, false, &ours, error));
    fetch self = {.memory_bytes = &reader->memory_bytes};
    const ckptd_code code = fetch_all(&self, reader, ours, count, error);
    free(self.span_starts.items);
    free(self.pieces.items);
    free(ours);
    return code;
}

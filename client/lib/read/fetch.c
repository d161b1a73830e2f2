/* ckptd_reader_read. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/cuda/upload.h"
#include "client/lib/read/crew.h"
#include "client/lib/sized.h"

typedef struct fetch {
    piece_list pieces;
    ARRAY(size_t) span_starts; /* a span is the pieces of one read; the last item ends them all */
    cuda_upload *upload;
} fetch;

static uint64_t end_of(const piece *which)
{
    return which->chunk->offset + which->chunk->stored_bytes;
}

/* Padding is read along with its neighbours; an unwanted chunk of any real size is not. */
static bool extends_span(const piece *first, const piece *next, uint64_t raw_bytes)
{
    return next->chunk->pack == first->chunk->pack &&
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

static ckptd_code deliver(const fetch *self, hand *own, const piece *which, const char *stored,
                          ckptd_error *error)
{
    if (which->tensor->memory == CKPTD_CUDA) {
        void *pinned = NULL;
        TRY(cuda_upload_buffer(self->upload, own->number, which->raw_bytes, &pinned, error));
        TRY(hand_decode(own, which, stored, pinned, error));
        return cuda_upload_send(self->upload, own->number, which->tensor->device, which->target,
                                (char *)pinned + which->skip_bytes, which->take_bytes, error);
    }
    if (which->take_bytes == which->raw_bytes) {
        return hand_decode(own, which, stored, which->target, error);
    }
    TRY(hand_decode(own, which, stored, own->scratch, error));
    memcpy(which->target, own->scratch + which->skip_bytes, which->take_bytes);
    return CKPTD_OK;
}

static ckptd_code fetch_span(void *context, hand *own, size_t span, ckptd_error *error)
{
    const fetch *self = context;
    const piece *first = &self->pieces.items[self->span_starts.items[span]];
    const piece *end = &self->pieces.items[self->span_starts.items[span + 1]];
    const uint64_t offset = first->chunk->offset;
    TRY(hand_read(own, first->chunk->pack, offset, end_of(end - 1) - offset, error));
    for (const piece *each = first; each < end; each++) {
        TRY(deliver(self, own, each, own->stored + (each->chunk->offset - offset), error));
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

static ckptd_code fetch_all(fetch *self, ckptd_reader *reader, const ckptd_tensor *tensors,
                            size_t count, ckptd_error *error)
{
    TRY(pieces_for_tensors(&reader->index, reader->checkpoint.path, tensors, count, &self->pieces,
                           error));
    TRY(cut_spans(self, error));
    const size_t spans = self->span_starts.count - 1;
    if (has_device_target(&self->pieces)) {
        TRY(cuda_upload_begin(tensors, count, crew_size(reader, spans), CHUNK_BYTES,
                              reader->options.timeout_ms, &self->upload, error));
    }
    reader->wrote_targets |= spans > 0;
    const ckptd_code code =
        crew_run(reader, spans, self->pieces.raw_bytes, fetch_span, self, error);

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
    TRY(sized_import_tensors(tensors, count, false, &ours, error));
    fetch self = {0};
    const ckptd_code code = fetch_all(&self, reader, ours, count, error);
    free(self.span_starts.items);
    free(self.pieces.items);
    free(ours);
    return code;
}

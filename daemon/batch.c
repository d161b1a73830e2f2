#include "daemon/batch.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "proto/base/file.h"
#include "proto/base/pages.h"

#define BUFFER_BYTES (CHUNK_BYTES + BATCH_MAX_CHUNKS * CHUNK_OVERHEAD_BYTES + FILE_MAX_ALIGNMENT)

bool batch_cursor_settle(batch_cursor *cursor, const table *layout)
{
    while (cursor->tensor < layout->count &&
           cursor->offset == table_data_bytes(&layout->tensors[cursor->tensor]) +
                                 table_sample_bytes(&layout->tensors[cursor->tensor])) {
        *cursor = (batch_cursor){cursor->tensor + 1, 0};
    }
    return cursor->tensor < layout->count;
}

ckptd_code batch_fill(batch *work, const table *layout, batch_cursor *cursor, ckptd_error *error)
{
    if (work->buffer == NULL && (work->buffer = pages_allocate(BUFFER_BYTES)) == NULL) {
        return error_errno(error, errno, "allocating an output buffer");
    }
    work->raw_bytes = 0;
    work->chunk_count = 0;
    while (work->chunk_count < BATCH_MAX_CHUNKS && batch_cursor_settle(cursor, layout)) {
        const ckptd_tensor *tensor = &layout->tensors[cursor->tensor];
        const uint64_t left_bytes = table_data_bytes(tensor) - cursor->offset;
        const size_t raw_bytes =
            left_bytes > 0 ? size_min(left_bytes, CHUNK_BYTES) : table_sample_bytes(tensor);
        if (work->raw_bytes + raw_bytes > CHUNK_BYTES) {
            break;
        }
        work->chunks[work->chunk_count++] = (batch_chunk){
            .tensor = cursor->tensor,
            .slot_offset = layout->offsets[cursor->tensor] + cursor->offset,
            .raw_bytes = raw_bytes,
            .is_sample = left_bytes == 0,
        };
        work->raw_bytes += raw_bytes;
        cursor->offset += raw_bytes;
        work->end_offset = layout->offsets[cursor->tensor] + cursor->offset;
    }
    return CKPTD_OK;
}

void batch_encode(batch *work, const table *layout, const char *slot, uint64_t ring_bytes,
                  ckptd_codec codec, chunk_encoder *encoder)
{
    size_t used = 0;
    for (size_t i = 0; i < work->chunk_count; i++) {
        batch_chunk *chunk = &work->chunks[i];
        const uint64_t offset =
            ring_bytes > 0 ? chunk->slot_offset % ring_bytes : chunk->slot_offset;
        if (chunk->is_sample) {
            chunk->summary = (chunk_summary){.hash = hash_bytes(slot + offset, chunk->raw_bytes)};
            continue;
        }
        chunk->summary = chunk_encode(encoder, codec, layout->tensors[chunk->tensor].dtype,
                                      slot + offset, chunk->raw_bytes, work->buffer + used);
        used += chunk->summary.stored_size;
    }
    memset(work->buffer + used, 0, size_round_up(used, file_alignment()) - used);
    work->stored_bytes = used;
}

void batch_free(batch *work)
{
    if (work->buffer != NULL) {
        munmap(work->buffer, BUFFER_BYTES);
        work->buffer = NULL;
    }
}

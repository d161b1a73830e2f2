#include "daemon/pipeline/batch.h"

#include <assert.h>
#include <string.h>

#include "daemon/pipeline/encode_pool.h"

static_assert(CHUNK_BYTES + (size_t)BATCH_MAX_CHUNKS * CHUNK_OVERHEAD_BYTES + FILE_MAX_ALIGNMENT <=
                  ENCODE_POOL_BUFFER_BYTES,
              "a batch fits its buffer");

ckptd_code batch_fill(batch *work, chunk_list *list, chunk_group group, size_t *cursor,
                      ckptd_error *error)
{
    work->raw_bytes = 0;
    work->chunk_count = 0;
    for (; work->chunk_count < BATCH_MAX_CHUNKS; ++*cursor) {
        TRY(chunk_list_cut(list, *cursor + 1, error));
        if (*cursor == list->all.count) {
            break;
        }
        const chunk_desc *next = &list->all.items[*cursor];
        if (next->group != group) {
            continue;
        }
        if (work->raw_bytes + next->raw_bytes > CHUNK_BYTES) {
            break;
        }
        work->chunks[work->chunk_count++] = (batch_chunk){.position = *cursor, .source = *next};
        work->raw_bytes += next->raw_bytes;
        work->end_offset = chunk_list_slot_offset(list->layout, next) + next->raw_bytes;
    }
    return CKPTD_OK;
}

void batch_encode(batch *work, const table *layout, const char *slot, uint64_t ring_bytes,
                  ckptd_codec codec, chunk_encoder *encoder, char *scratch)
{
    size_t used = 0;
    for (size_t i = 0; i < work->chunk_count; i++) {
        batch_chunk *chunk = &work->chunks[i];
        const chunk_desc *source = &chunk->source;
        const char *raw =
            ring_bytes > 0 ? slot + chunk_list_slot_offset(layout, source) % ring_bytes
                           : chunk_list_bytes(layout, source, slot, 0, source->raw_bytes, scratch);
        chunk->summary = chunk_encode(encoder, codec, layout->tensors[source->tensor].dtype, raw,
                                      source->raw_bytes, work->buffer + used);
        used += chunk->summary.stored_size;
    }
    memset(work->buffer + used, 0, size_round_up(used, file_alignment()) - used);
    work->stored_bytes = used;
}

void batch_place(const batch *work, chunk_list *list, uint32_t pack, uint64_t offset)
{
    for (size_t i = 0; i < work->chunk_count; i++) {
        const chunk_summary *summary = &work->chunks[i].summary;
        chunk_desc *own = &list->all.items[work->chunks[i].position];
        own->has_changed = own->has_base && !hash_equal(own->place.hash, summary->hash);
        own->place = (chunk_place){offset, pack, (uint32_t)summary->stored_size, summary->hash};
        own->has_nan = summary->has_nan;
        offset += summary->stored_size;
    }
}

#include "client/lib/api/slot_source.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "common/codec/copy.h"
#include "common/tensor/strided.h"
#include "common/util/pages.h"
#include "proto/slot_table.h"

typedef struct slot_source {
    const char *bytes;
    uint64_t size_bytes;
    table layout;
    name_map names;
} slot_source;

static bool is_same_part(const ckptd_tensor *held, const stored_part *part)
{
    return slot_table_data_bytes(held) == part->size_bytes &&
           region_of(held).first_element == part->held.first_element;
}

static bool copy_chunk(void *context, const chunk_read *which, void *raw)
{
    const slot_source *from = context;
    size_t position = name_map_find(&from->names, which->part->name);
    while (position != NAME_MAP_ABSENT &&
           !is_same_part(&from->layout.tensors[position], which->part)) {
        position = name_map_next(&from->names, position);
    }
    if (position == NAME_MAP_ABSENT) {
        return false;
    }
    /* The slot's trainer is dead. The hash comes second, so a later save into it would show. */
    const char *data = from->bytes + from->layout.offsets[position];
    strided order;
    if (strided_of(&from->layout.tensors[position], &order)) {
        strided_gather(&order, data, which->raw_offset, which->raw_bytes, raw);
        return hash_equal(hash_bytes(raw, which->raw_bytes), which->chunk->hash);
    }
    return hash_equal(copy_and_hash(raw, data + which->raw_offset, which->raw_bytes),
                      which->chunk->hash);
}

static void close_source(void *context)
{
    slot_source *opened = context;
    if (opened->bytes != NULL) {
        munmap((void *)opened->bytes, opened->size_bytes);
    }
    name_map_free(&opened->names);
    slot_table_free(&opened->layout);
    free(opened);
}

chunk_cache slot_source_open(int fd, uint64_t size_bytes, uint64_t table_offset,
                             uint64_t table_bytes)
{
    if (!size_fits(table_offset, table_bytes, size_bytes)) {
        return (chunk_cache){0};
    }
    slot_source *opened = calloc(1, sizeof *opened);
    if (opened == NULL) {
        return (chunk_cache){0};
    }
    opened->size_bytes = size_bytes;
    opened->bytes = pages_map(fd, size_bytes, PROT_READ);
    ckptd_error ignored;
    table *layout = &opened->layout;
    if (opened->bytes == NULL ||
        slot_table_read(opened->bytes + table_offset, table_bytes, table_offset, CKPTD_MAX_RANKS,
                        layout, &ignored) != CKPTD_OK ||
        name_map_build_repeating(&opened->names, &layout->tensors->name, sizeof *layout->tensors,
                                 layout->count, &ignored) != CKPTD_OK) {
        close_source(opened);
        return (chunk_cache){0};
    }
    return (chunk_cache){copy_chunk, close_source, opened};
}

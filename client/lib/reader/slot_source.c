#include "client/lib/reader/slot_source.h"

#include <sys/mman.h>

#include "common/codec/copy.h"
#include "common/tensor/strided.h"
#include "common/util/pages.h"

void slot_source_open(slot_source *opened, int fd, uint64_t size_bytes, uint64_t table_offset,
                      uint64_t table_bytes)
{
    *opened = (slot_source){.size_bytes = size_bytes};
    if (!size_fits(table_offset, table_bytes, size_bytes) ||
        (opened->bytes = pages_map(fd, size_bytes, PROT_READ)) == NULL) {
        return;
    }
    ckptd_error ignored;
    table *layout = &opened->layout;
    if (slot_table_read(opened->bytes + table_offset, table_bytes, table_offset, CKPTD_MAX_RANKS,
                        layout, &ignored) != CKPTD_OK ||
        name_map_build_repeating(&opened->names, &layout->tensors->name, sizeof *layout->tensors,
                                 layout->count, &ignored) != CKPTD_OK) {
        slot_source_close(opened);
    }
}

static bool is_same_part(const ckptd_tensor *held, const stored_part *part)
{
    return slot_table_data_bytes(held) == part->size_bytes &&
           region_of(held).first_element == part->held.first_element;
}

bool slot_source_copy(const slot_source *from, const piece *which, void *raw)
{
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

void slot_source_close(slot_source *opened)
{
    if (opened->bytes != NULL) {
        munmap((void *)opened->bytes, opened->size_bytes);
    }
    name_map_free(&opened->names);
    slot_table_free(&opened->layout);
    *opened = (slot_source){0};
}

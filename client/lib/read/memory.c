#include "client/lib/read/memory.h"

#include <sys/mman.h>

#include "proto/base/pages.h"
#include "proto/codec/copy.h"
#include "proto/codec/strided.h"

void memory_open(memory_source *opened, const slot *place)
{
    const slot_contents *held = &place->held;
    *opened = (memory_source){.size_bytes = place->size_bytes, .held = *held};
    if (!size_fits(held->table_offset, held->table_bytes, place->size_bytes) ||
        (opened->bytes = pages_map(place->fd, place->size_bytes, PROT_READ)) == NULL) {
        return;
    }
    ckptd_error ignored;
    table *layout = &opened->layout;
    if (table_read(opened->bytes + held->table_offset, held->table_bytes, held->table_offset,
                   CKPTD_MAX_RANKS, layout, &ignored) != CKPTD_OK ||
        namemap_build_repeating(&opened->names, &layout->tensors->name, sizeof *layout->tensors,
                                layout->count, &ignored) != CKPTD_OK) {
        memory_close(opened);
    }
}

static bool is_same_part(const ckptd_tensor *held, const stored_part *part)
{
    return table_data_bytes(held) == part->size_bytes &&
           region_of(held).first_element == part->held.first_element;
}

bool memory_copy(const memory_source *from, const piece *which, void *raw)
{
    size_t position = namemap_find(&from->names, which->part->name);
    while (position != NAMEMAP_ABSENT &&
           !is_same_part(&from->layout.tensors[position], which->part)) {
        position = namemap_next(&from->names, position);
    }
    if (position == NAMEMAP_ABSENT) {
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

void memory_close(memory_source *opened)
{
    if (opened->bytes != NULL) {
        munmap((void *)opened->bytes, opened->size_bytes);
    }
    namemap_free(&opened->names);
    table_free(&opened->layout);
    *opened = (memory_source){0};
}

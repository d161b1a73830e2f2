#include "client/lib/read/memory.h"

#include <string.h>
#include <sys/mman.h>

#include "proto/base/pages.h"
#include "proto/codec/copy.h"

/* Small enough to stay in the first-level cache between the hash and the store. */
#define TILE_BYTES (4 * KIB)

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
        namemap_build(&opened->names, &layout->tensors->name, sizeof *layout->tensors,
                      layout->count, CKPTD_ERR_INVALID, &ignored) != CKPTD_OK) {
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
    const size_t position = namemap_find(&from->names, which->part->name);
    if (position == NAMEMAP_ABSENT || !is_same_part(&from->layout.tensors[position], which->part)) {
        return false;
    }
    /* What is hashed is a private copy, so it is also exactly what is stored. */
    const char *source = from->bytes + from->layout.offsets[position] + which->raw_offset;
    _Alignas(64) char tile[TILE_BYTES];
    hash_stream stream;
    hash_start(&stream);
    for (size_t at = 0; at < which->raw_bytes; at += TILE_BYTES) {
        const size_t size = size_min(TILE_BYTES, which->raw_bytes - at);
        memcpy(tile, source + at, size);
        hash_update(&stream, tile, size);
        copy_streaming((char *)raw + at, tile, size);
    }
    return hash_equal(hash_digest(&stream), which->chunk->hash);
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

/* A checkpoint's indexes in memory, checked, as one rank sees them: its own tensors, and those that
 * the ranks share, each with the parts that make it up. */
#ifndef CKPTD_FORMAT_CHECKPOINT_INDEX_H
#define CKPTD_FORMAT_CHECKPOINT_INDEX_H

#include "common/format/manifest.h"
#include "common/tensor/name_map.h"
#include "common/tensor/region.h"

/* A tensor or shard that one rank stored. */
typedef struct stored_part {
    const char *name;
    region held;
    uint64_t size_bytes;
    size_t first_chunk;
    size_t previous;     /* the position plus one of another part of the same tensor, or 0 */
    size_t read_instead; /* likewise, if it is of another set of ranks: the viewer's own set's */
    uint64_t stored_bytes;
    bool has_nan;
} stored_part;

typedef struct stored_tensor {
    ckptd_entry entry;
    size_t last_part;     /* its position plus one, or 0; an alias has its target's */
    const uint64_t *view; /* as in ckptd_tensor. A view has no part */
    bool is_viewed;
} stored_tensor;

typedef struct stored_pack {
    const char *name;
    file_record record;
    bool is_raw; /* it has a path of its own, and its chunks are not encoded */
    ckptd_format format;
    const char *key;
} stored_pack;

typedef struct stored_file {
    ckptd_file entry;
    file_record record;
    bool is_edited; /* the other two then describe what it holds now */
} stored_file;

typedef struct checkpoint_index {
    ARRAY(stored_tensor) tensors;
    ARRAY(stored_part) parts;
    /* `pack` is a position in `packs`. Within a pack they rise, and do not overlap. */
    ARRAY(chunk_place) chunks;
    ARRAY(stored_pack) packs;
    ARRAY(stored_file) files;
    bool has_views;
    name_map names;
    arena memory;
} checkpoint_index;

/* Checks each index against its record, that they fit together, and the side files. Whatever the
 * result, checkpoint_index_free must follow. */
ckptd_code checkpoint_index_load(store checkpoint, const file_record *indexes, uint32_t ranks,
                                 uint32_t rank, checkpoint_index *loaded, ckptd_error *error);

ckptd_code checkpoint_index_open_pack(store checkpoint, const checkpoint_index *loaded, size_t pack,
                                      store_object *opened, ckptd_error *error);

/* Checks that each pack is there at its size. */
ckptd_code checkpoint_index_check_packs(store checkpoint, const checkpoint_index *loaded,
                                        ckptd_error *error);

/* Of a side file, or of any file of a capture. NULL if there is none. */
const file_record *checkpoint_index_find_file(const checkpoint_index *loaded, const char *path);

/* NULL if there is none. */
const stored_tensor *checkpoint_index_find(const checkpoint_index *loaded, const char *name);

void checkpoint_index_free(checkpoint_index *loaded);

#endif

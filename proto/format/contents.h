/* A rank's index in memory, checked: its tensors, and where their chunks are. */
#ifndef CKPTD_FORMAT_CONTENTS_H
#define CKPTD_FORMAT_CONTENTS_H

#include "proto/format/index.h"
#include "proto/format/namemap.h"

typedef struct stored_tensor {
    ckptd_entry entry;
    size_t first_chunk; /* an alias has its target's */
} stored_tensor;

typedef struct stored_file {
    ckptd_file entry;
    file_record record;
} stored_file;

typedef struct contents {
    uint32_t rank;
    ARRAY(stored_tensor) tensors;
    ARRAY(chunk_place) chunks; /* within a pack, in rising order and not overlapping */
    ARRAY(file_record) packs;
    ARRAY(stored_file) files;
    namemap names;
    arena memory;
} contents;

/* Checks the index against `expected`, the side files, and that each pack is there at its size.
 * Whatever the result, contents_free must follow. */
ckptd_code contents_load(const folder *checkpoint, uint32_t rank, const file_record *expected,
                         contents *loaded, ckptd_error *error);

/* NULL if there is none. */
const stored_tensor *contents_find(const contents *loaded, const char *name);

void contents_free(contents *loaded);

#endif

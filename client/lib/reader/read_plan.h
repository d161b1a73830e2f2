/* Turns a request for tensors into the chunks that must be decoded, and where each one goes. */
#ifndef CKPTD_LIB_READER_READ_PLAN_H
#define CKPTD_LIB_READER_READ_PLAN_H

#include "common/format/checkpoint_index.h"

typedef struct piece {
    const chunk_place *chunk;
    const stored_part *part;
    const ckptd_tensor *tensor; /* NULL if the chunk is only to be checked */
    char *target;               /* as if the tensor were row-major */
    uint64_t raw_offset;        /* of the chunk in its part */
    uint32_t raw_bytes;         /* of the chunk */
    uint32_t skip_bytes;        /* of those, before the ones wanted */
    uint32_t take_bytes;
    bool is_scattered; /* more runs of it are wanted, after the one described here */
} piece;

/* In the order in which they are stored. */
typedef struct piece_list {
    piece *items;
    size_t count;
    size_t capacity;
    uint64_t raw_bytes;
} piece_list;

/* Checks the whole request first, and lists every mismatch. `path` is the checkpoint's, for errors.
 * Whatever the result, the caller frees list->items. */
ckptd_code read_plan_for_tensors(const checkpoint_index *index, const char *path,
                                 const ckptd_tensor *tensors, size_t count, piece_list *list,
                                 ckptd_error *error);

/* The walk over what a piece's tensor wants of its chunk. `wanted` must outlive it. */
overlap read_plan_overlap(const piece *which, region *wanted);

/* Every chunk, with no target. */
ckptd_code read_plan_for_all(const checkpoint_index *index, piece_list *list, ckptd_error *error);

#endif

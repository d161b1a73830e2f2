/* Turns a request for tensors into the chunks that must be decoded, and where each one goes. */
#ifndef CKPTD_READER_READ_PLAN_H
#define CKPTD_READER_READ_PLAN_H

#include "common/format/checkpoint_index.h"

/* One chunk, and what one tensor wants of it. */
typedef struct chunk_read {
    const chunk_place *chunk;
    const stored_part *part;
    const ckptd_tensor *tensor; /* NULL if the chunk is only to be checked */
    char *target;               /* as if the tensor were row-major */
    uint64_t raw_offset;        /* of the chunk in its part */
    uint32_t raw_bytes;         /* of the chunk */
    uint32_t skip_bytes;        /* of those, before the ones wanted */
    uint32_t take_bytes;
    bool is_scattered; /* more runs of it are wanted, after the one described here */
} chunk_read;

/* In the order in which they are stored. */
typedef struct read_plan {
    chunk_read *items;
    size_t count;
    size_t capacity;
    uint64_t raw_bytes;
} read_plan;

/* Checks the whole request first, and lists every mismatch. `path` is the checkpoint's, for errors.
 * Whatever the result, the caller frees plan->items. */
ckptd_code read_plan_for_tensors(const checkpoint_index *index, const char *path,
                                 const ckptd_tensor *tensors, size_t count, read_plan *plan,
                                 ckptd_error *error);

/* The walk over what a read's tensor wants of its chunk. `wanted` must outlive it. */
overlap read_plan_overlap(const chunk_read *which, region *wanted);

/* Every chunk, with no target. */
ckptd_code read_plan_for_all(const checkpoint_index *index, read_plan *plan, ckptd_error *error);

#endif

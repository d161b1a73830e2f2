/* The elements that a part holds, as runs in the flattened whole tensor, and where two parts meet.
 */
#ifndef CKPTD_TENSOR_REGION_H
#define CKPTD_TENSOR_REGION_H

#include <stdbool.h>

#include "ckptd.h"

/* Equal runs in rising order, which lie back to back in the part's own data. It points into the
 * description that it was made from. */
typedef struct region {
    uint64_t run_elements;
    uint64_t run_count;
    uint64_t first_element;  /* of the first run */
    uint32_t outer_dims;     /* that are stepped through from run to run */
    uint64_t inner_elements; /* of the whole tensor, in one step of the last of those */
    const uint64_t *shape;
    const uint64_t *extent;
} region;

/* For a description that has been checked. */
region region_of(const ckptd_tensor *tensor);

/* Goes through the elements [next, end) of a stored part's data that a wanted part has too. */
typedef struct overlap {
    const region *stored;
    const region *wanted;
    uint64_t next;
    uint64_t end;
} overlap;

/* Consecutive elements in both parts' data. */
typedef struct overlap_run {
    uint64_t stored_at;
    uint64_t wanted_at;
    uint64_t count;
} overlap_run;

/* Moves `next` on to the first element that both have. False if there is none. */
bool overlap_seek(overlap *walk);

/* The next run, as long as it can be made. False at the end. */
bool overlap_next(overlap *walk, overlap_run *run);

#endif

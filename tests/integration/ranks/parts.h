/* Parts of tensors whose every element follows from a seed, the tensor's name and the element's
 * place in the whole. Places are worked out one by one, as the reference for the product's runs. */
#ifndef CKPTD_TESTS_INTEGRATION_RANKS_PARTS_H
#define CKPTD_TESTS_INTEGRATION_RANKS_PARTS_H

#include "tests/support/c/state.h"

#define DIMS(...) ((const uint64_t[]){__VA_ARGS__})

/* Adds the tensor that `like` describes by name, dtype, shape and part. Those are copied. The
 * result lasts until the next tensor is added. */
ckptd_tensor *parts_add(test_state *state, const ckptd_tensor *like);

/* These are int32. */
ckptd_tensor *parts_add_box(test_state *state, const char *name, const uint64_t shape[2],
                            const uint64_t offset[2], const uint64_t extent[2]);
ckptd_tensor *parts_add_range(test_state *state, const char *name, const uint64_t shape[2],
                              uint64_t start, uint64_t count);
/* One rank's rows as torch deals them, so that the last ranks may have none. */
ckptd_tensor *parts_add_rows(test_state *state, const char *name, const uint64_t shape[2],
                             uint32_t rank, uint32_t ranks);

void parts_replicate(ckptd_tensor *tensor, uint32_t replica, uint32_t replicas, uint64_t group);
void parts_add_alias(test_state *state, const char *name, const char *target);

/* The rows "weight", the replica "shared", and "own". */
test_state parts_usual(uint32_t rank, uint32_t ranks);

/* The position in the flattened whole of the element at `position` in the part's data. */
uint64_t parts_locate(const ckptd_tensor *tensor, uint64_t position);

/* Only the tensor called "own" has values that depend on `rank`. */
void parts_fill(const test_state *state, int64_t seed, uint32_t rank);
bool parts_hold(const test_state *state, int64_t seed, uint32_t rank);

/* A seeded number below `bound`. */
uint64_t parts_random(uint64_t *seed, uint64_t bound);

typedef struct part_numbers {
    uint64_t offset[CKPTD_MAX_DIMS];
    uint64_t extent[CKPTD_MAX_DIMS];
} part_numbers;

/* Makes `tensor` all of itself, a box or a range, perhaps empty. It then points into `numbers`. */
void parts_choose(ckptd_tensor *tensor, part_numbers *numbers, uint64_t *seed);

#endif

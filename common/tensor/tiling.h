/* Checks that shards cover their tensor exactly once, in constant memory. */
#ifndef CKPTD_TENSOR_TILING_H
#define CKPTD_TENSOR_TILING_H

#include <stdbool.h>

#include "common/util/error.h"

typedef struct tiling {
    ckptd_part kind;  /* of the shards that are not empty */
    bool is_overfull; /* tiling_add was given more elements than the tensor has */
    uint64_t elements;
    uint64_t missing_elements;
    uint64_t missing_weight;
} tiling;

tiling tiling_begin(const ckptd_tensor *tensor);

/* For checked shards of one shape. Both fail with CKPTD_ERR_MISMATCH, naming the tensor. */
ckptd_code tiling_add(tiling *sum, const ckptd_tensor *shard, ckptd_error *error);
ckptd_code tiling_finish(const tiling *sum, const char *name, ckptd_error *error);

#endif

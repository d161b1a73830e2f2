/* Comparing every two shards would take quadratic time. Instead each boundary on each axis gets a
 * pseudo-random number, and a box weighs the product, over the axes, of the difference between its
 * two boundaries' numbers. Weights add up as volumes do, so the shards' sum is the whole tensor's
 * weight if they tile it. If they do not, the sums differ but for a chance of about 2^-55. */
#include "common/tensor/tiling.h"

#include <inttypes.h>

#include "common/codec/hash.h"
#include "common/tensor/tensor.h"

#define PRIME ((UINT64_C(1) << 61) - 1)

__extension__ typedef unsigned __int128 wide;

static uint64_t boundary_number(uint32_t dim, uint64_t position)
{
    const uint64_t key[] = {dim, position};
    return hash_bytes(key, sizeof key).low % PRIME;
}

/* `offset` may be NULL, for zeros. */
static uint64_t weigh(uint32_t dims, const uint64_t *offset, const uint64_t *extent)
{
    uint64_t weight = 1;
    for (uint32_t dim = 0; dim < dims; dim++) {
        const uint64_t start = offset != NULL ? offset[dim] : 0;
        const uint64_t side =
            PRIME + boundary_number(dim, start + extent[dim]) - boundary_number(dim, start);
        weight = (uint64_t)((wide)weight * side % PRIME);
    }
    return weight;
}

tiling tiling_begin(const ckptd_tensor *tensor)
{
    const uint64_t elements = tensor_elements(tensor->shape, tensor->ndim);
    return (tiling){.elements = elements, .missing_elements = elements};
}

ckptd_code tiling_add(tiling *sum, const ckptd_tensor *shard, ckptd_error *error)
{
    const uint32_t dims = tensor_part_dims(shard);
    const uint64_t elements = tensor_elements(shard->part_extent, dims);
    if (elements == 0) {
        return CKPTD_OK;
    }
    if (sum->kind == CKPTD_WHOLE) {
        sum->kind = shard->part;
        sum->missing_weight =
            weigh(dims, NULL, shard->part == CKPTD_BOX ? shard->shape : &sum->elements);
    }
    if (sum->kind != shard->part) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "tensor '%s' has both boxes and ranges as shards", shard->name);
    }
    if (elements > sum->missing_elements) {
        sum->is_overfull = true;
        return error_set(error, CKPTD_ERR_MISMATCH, "the shards of tensor '%s' overlap",
                         shard->name);
    }
    sum->missing_elements -= elements;
    sum->missing_weight =
        (sum->missing_weight + PRIME - weigh(dims, shard->part_offset, shard->part_extent)) % PRIME;
    return CKPTD_OK;
}

ckptd_code tiling_finish(const tiling *sum, const char *name, ckptd_error *error)
{
    if (sum->missing_elements > 0) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "the shards of tensor '%s' leave a gap: they have %" PRIu64
                         " of its %" PRIu64 " elements",
                         name, sum->elements - sum->missing_elements, sum->elements);
    }
    if (sum->missing_weight != 0) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "the shards of tensor '%s' overlap, and leave a gap elsewhere", name);
    }
    return CKPTD_OK;
}

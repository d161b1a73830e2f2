#include "tests/integration/ranks/parts.h"

#include <stdlib.h>
#include <string.h>

#include "common/codec/hash.h"
#include "common/tensor/tensor.h"
#include "common/util/size.h"

static const uint64_t *keep(test_state *state, const uint64_t *numbers, uint32_t count)
{
    uint64_t *kept = arena_alloc(&state->memory, (count + 1) * sizeof *kept);
    if (kept == NULL) {
        abort();
    }
    for (uint32_t i = 0; i < count; i++) {
        kept[i] = numbers[i];
    }
    return kept;
}

ckptd_tensor *parts_add(test_state *state, const ckptd_tensor *like)
{
    if (like->part == CKPTD_WHOLE) {
        return state_add_shaped(state, like->name, like->dtype, like->ndim, like->shape);
    }
    const uint32_t dims = tensor_part_dims(like);
    ckptd_tensor *made = state_add_shaped(state, like->name, like->dtype, dims, like->part_extent);
    made->part = like->part;
    made->part_extent = made->shape;
    made->part_offset = keep(state, like->part_offset, dims);
    made->ndim = like->ndim;
    made->shape = keep(state, like->shape, like->ndim);
    return made;
}

static ckptd_tensor *add_matrix(test_state *state, const char *name, const uint64_t *shape,
                                ckptd_part part, const uint64_t *offset, const uint64_t *extent)
{
    return parts_add(state, &(ckptd_tensor){.name = name,
                                            .dtype = CKPTD_INT32,
                                            .ndim = 2,
                                            .shape = shape,
                                            .part = part,
                                            .part_offset = offset,
                                            .part_extent = extent});
}

ckptd_tensor *parts_add_box(test_state *state, const char *name, const uint64_t shape[2],
                            const uint64_t offset[2], const uint64_t extent[2])
{
    return add_matrix(state, name, shape, CKPTD_BOX, offset, extent);
}

ckptd_tensor *parts_add_range(test_state *state, const char *name, const uint64_t shape[2],
                              uint64_t start, uint64_t count)
{
    return add_matrix(state, name, shape, CKPTD_RANGE, &start, &count);
}

ckptd_tensor *parts_add_rows(test_state *state, const char *name, const uint64_t shape[2],
                             uint32_t rank, uint32_t ranks)
{
    const uint64_t each = size_div_up(shape[0], ranks);
    const uint64_t first = size_min(rank * each, shape[0]);
    return parts_add_box(state, name, shape, DIMS(first, 0),
                         DIMS(size_min(each, shape[0] - first), shape[1]));
}

void parts_replicate(ckptd_tensor *tensor, uint32_t replica, uint32_t replicas, uint64_t group)
{
    tensor->replica = replica;
    tensor->replicas = replicas;
    tensor->replica_group = group;
}

void parts_add_alias(test_state *state, const char *name, const char *target)
{
    state_add(state, name, CKPTD_INT32, 0)->alias_of = target;
}

test_state parts_usual(uint32_t rank, uint32_t ranks)
{
    test_state state = {0};
    parts_add_rows(&state, "weight", DIMS(7, 300), rank, ranks);
    parts_replicate(state_add(&state, "shared", CKPTD_INT32, 500), rank, ranks, 0);
    state_add(&state, "own", CKPTD_INT64, 8);
    return state;
}

uint64_t parts_locate(const ckptd_tensor *tensor, uint64_t position)
{
    if (tensor->part != CKPTD_BOX) {
        return position + (tensor->part == CKPTD_RANGE ? tensor->part_offset[0] : 0);
    }
    uint64_t place = 0;
    uint64_t stride = 1;
    for (uint32_t dim = tensor->ndim; dim-- > 0;) {
        place += (tensor->part_offset[dim] + position % tensor->part_extent[dim]) * stride;
        position /= tensor->part_extent[dim];
        stride *= tensor->shape[dim];
    }
    return place;
}

static uint64_t mix(uint64_t word)
{
    word = (word ^ (word >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    word = (word ^ (word >> 27)) * UINT64_C(0x94d049bb133111eb);
    return word ^ (word >> 31);
}

/* Writes the values, or compares them. */
static bool visit(const test_state *state, int64_t seed, uint32_t rank, bool writes)
{
    for (size_t i = 0; i < state->count; i++) {
        const ckptd_tensor *tensor = &state->items[i];
        const size_t element_bytes = ckptd_dtype_size(tensor->dtype);
        const uint64_t base =
            mix(hash_bytes(tensor->name, strlen(tensor->name)).low +
                (uint64_t)seed * CKPTD_MAX_RANKS + (strcmp(tensor->name, "own") == 0 ? rank : 0));
        for (uint64_t at = 0; at < tensor->size_bytes / element_bytes; at++) {
            const uint64_t word = mix(base + parts_locate(tensor, at));
            const uint64_t value[] = {word, ~word};
            char *element = (char *)tensor->data + at * element_bytes;
            if (writes) {
                memcpy(element, value, element_bytes);
            } else if (memcmp(element, value, element_bytes) != 0) {
                return false;
            }
        }
    }
    return true;
}

void parts_fill(const test_state *state, int64_t seed, uint32_t rank)
{
    visit(state, seed, rank, true);
}

bool parts_hold(const test_state *state, int64_t seed, uint32_t rank)
{
    return visit(state, seed, rank, false);
}

uint64_t parts_random(uint64_t *seed, uint64_t bound)
{
    return mix(*seed += UINT64_C(0x9e3779b97f4a7c15)) % bound;
}

void parts_choose(ckptd_tensor *tensor, part_numbers *numbers, uint64_t *seed)
{
    static const ckptd_part kinds[] = {CKPTD_WHOLE, CKPTD_RANGE, CKPTD_BOX, CKPTD_BOX};
    tensor->part = kinds[parts_random(seed, COUNT_OF(kinds))];
    tensor->part_offset = numbers->offset;
    tensor->part_extent = numbers->extent;
    for (uint32_t dim = 0; dim < tensor_part_dims(tensor); dim++) {
        const bool is_box = tensor->part == CKPTD_BOX;
        const uint64_t size =
            is_box ? tensor->shape[dim] : tensor_elements(tensor->shape, tensor->ndim);
        const bool is_full = is_box && parts_random(seed, 2) == 0;
        const uint64_t one = is_full ? 0 : parts_random(seed, size + 1);
        const uint64_t other = is_full ? size : parts_random(seed, size + 1);
        numbers->offset[dim] = size_min(one, other);
        numbers->extent[dim] = size_max(one, other) - numbers->offset[dim];
    }
}

#include "tests/support/c/state.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/size.h"
#include "common/util/thread.h"

ckptd_tensor *state_add_shaped(test_state *state, const char *name, ckptd_dtype dtype,
                               uint32_t ndim, const uint64_t *shape)
{
    ckptd_tensor tensor = CKPTD_TENSOR_INIT;
    uint64_t *kept = arena_alloc(&state->memory, (ndim + 1) * sizeof *kept);
    tensor.name = arena_strdup(&state->memory, name);
    if (kept == NULL || tensor.name == NULL) {
        abort();
    }
    tensor.dtype = dtype;
    tensor.ndim = ndim;
    tensor.shape = kept;
    tensor.size_bytes = ckptd_dtype_size(dtype);
    for (uint32_t i = 0; i < ndim; i++) {
        kept[i] = shape[i];
        tensor.size_bytes *= shape[i];
    }
    tensor.data = tensor.size_bytes > 0 ? calloc(1, tensor.size_bytes) : NULL;
    if ((tensor.size_bytes > 0 && tensor.data == NULL) || !array_push(state, tensor)) {
        abort();
    }
    return &state->items[state->count - 1];
}

ckptd_tensor *state_add(test_state *state, const char *name, ckptd_dtype dtype, uint64_t elements)
{
    return state_add_shaped(state, name, dtype, 1, &elements);
}

test_state state_small(void)
{
    test_state state = {0};
    state_add(&state, "weight", CKPTD_FLOAT32, 20000);
    state_add(&state, "bias", CKPTD_INT64, 10);
    return state;
}

void state_add_large(test_state *state)
{
    state_add(state, "large", CKPTD_FLOAT32, 23 * MIB / 4 + 3);
}

void state_add_transposed(test_state *state)
{
    static const uint64_t shape[] = {1100, 1000};
    static const uint32_t order[] = {1, 0};
    state_add_shaped(state, "transposed", CKPTD_FLOAT32, 2, shape)->axis_order = order;
}

void state_add_bulk(test_state *state)
{
    const uint64_t buffers = size_min(2 * (uint64_t)thread_cpu_count() + 6, 80);
    state_add(state, "bulk", CKPTD_BYTES, (buffers + 4) * 4 * MIB);
}

uint64_t state_bytes(const test_state *state)
{
    uint64_t sum_bytes = 0;
    for (size_t i = 0; i < state->count; i++) {
        sum_bytes += state->items[i].size_bytes;
    }
    return sum_bytes;
}

/* Of every four bytes, two are noise, one has few values and one is constant. */
static uint64_t word_at(int64_t seed, size_t tensor, uint64_t index)
{
    uint64_t word = ((uint64_t)seed << 48) + ((uint64_t)tensor << 28) + index + 1;
    for (int round = 0; round < 3; round++) {
        word *= 0x9e3779b97f4a7c15U;
        word ^= word >> 29;
    }
    return (word & 0x0007ffff0007ffffU) | 0x3c0000003c000000U;
}

void state_fill(const test_state *state, int64_t seed)
{
    for (size_t i = 0; i < state->count; i++) {
        const ckptd_tensor *tensor = &state->items[i];
        uint64_t *words = tensor->data;
        const uint64_t count = tensor->size_bytes / sizeof *words;
        for (uint64_t at = 0; at < count; at++) {
            words[at] = word_at(seed, i, at);
        }
        const uint64_t last = word_at(seed, i, count);
        if (tensor->size_bytes % sizeof last != 0) {
            memcpy(words + count, &last, tensor->size_bytes % sizeof last);
        }
    }
}

bool state_holds(const test_state *state, int64_t seed)
{
    for (size_t i = 0; i < state->count; i++) {
        const ckptd_tensor *tensor = &state->items[i];
        const uint64_t *words = tensor->data;
        const uint64_t count = tensor->size_bytes / sizeof *words;
        for (uint64_t at = 0; at < count; at++) {
            if (words[at] != word_at(seed, i, at)) {
                return false;
            }
        }
        const uint64_t last = word_at(seed, i, count);
        const size_t rest_bytes = tensor->size_bytes % sizeof last;
        if (rest_bytes != 0 && memcmp(words + count, &last, rest_bytes) != 0) {
            return false;
        }
    }
    return true;
}

void state_free(test_state *state)
{
    for (size_t i = 0; i < state->count; i++) {
        free(state->items[i].data);
    }
    free(state->items);
    arena_free(&state->memory);
    *state = (test_state){0};
}

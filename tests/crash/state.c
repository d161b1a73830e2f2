#include "tests/crash/state.h"

#include <inttypes.h>
#include <stdio.h>

enum { FROZEN_TENSORS = 2, GROWING = 2 };

/* The masks give the codec floats, noise, runs and zeros, and no NaN. The first two tensors are the
 * same at every step and fill a pack, which the second save copies and later ones link. */
static const struct {
    const char *name;
    ckptd_dtype dtype;
    uint64_t size_bytes;
    uint64_t mask;
} kinds[TENSORS] = {
    {"model/weight", CKPTD_FLOAT32, 2048, 0x81ffffff81ffffff},
    {"rng", CKPTD_UINT8, 64, UINT64_MAX},
    {"model/embedding", CKPTD_BFLOAT16, 512, 0x81ff81ff81ff81ff},
    {"counts", CKPTD_INT64, 256, 0x3},
    {"bias", CKPTD_FLOAT32, 256, 0},
};

state expected;

bool state_is_large(int64_t step)
{
    return step % 10 == 9;
}

void state_make(state *made, int64_t step, uint64_t seed)
{
    uint64_t *next = made->words;
    for (size_t i = 0; i < TENSORS; i++) {
        const uint64_t size_bytes =
            i == GROWING && state_is_large(step) ? LARGE_BYTES : kinds[i].size_bytes;
        made->shapes[i] = size_bytes / ckptd_dtype_size(kinds[i].dtype);
        made->tensors[i] = (ckptd_tensor){.struct_size = sizeof(ckptd_tensor),
                                          .name = kinds[i].name,
                                          .dtype = kinds[i].dtype,
                                          .ndim = 1,
                                          .shape = &made->shapes[i],
                                          .data = next,
                                          .size_bytes = size_bytes};
        uint64_t same_seed = 1;
        uint64_t *source = i < FROZEN_TENSORS ? &same_seed : &seed;
        for (uint64_t done = 0; done < size_bytes; done += sizeof *next) {
            *next++ = seed == 0 ? UINT64_MAX : random_next(source) & kinds[i].mask;
        }
    }
    made->size_bytes = (size_t)(next - made->words) * sizeof *next;
    snprintf(made->side, sizeof made->side, "{\"seed\": %20" PRIu64 "}\n", seed);
}

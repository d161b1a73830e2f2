/* Tensors whose bytes follow from a seed, so that a test can tell which save it has read back. */
#ifndef CKPTD_TESTS_SUPPORT_C_STATE_H
#define CKPTD_TESTS_SUPPORT_C_STATE_H

#include "common/util/buffer.h"

/* Zeroed, it is empty. Each tensor has an allocation of its own, where an overrun is noticed. */
typedef struct test_state {
    ckptd_tensor *items;
    size_t count;
    size_t capacity;
    arena memory;
} test_state;

/* The name and shape are copied. The result lasts until the next tensor is added. */
ckptd_tensor *state_add_shaped(test_state *state, const char *name, ckptd_dtype dtype,
                               uint32_t ndim, const uint64_t *shape);
ckptd_tensor *state_add(test_state *state, const char *name, ckptd_dtype dtype, uint64_t elements);

/* "weight", float32[20000], and "bias", int64[10]. */
test_state state_small(void);

/* Adds "large", float32 of 23 MiB and a bit: several chunks, and more than the smallest ring. */
void state_add_large(test_state *state);

/* Adds "transposed", a float32 matrix of two chunks that lies column by column. */
void state_add_transposed(test_state *state);

/* Adds more than a save's buffers in the daemon take, so that a stalled disk stalls windows too. */
void state_add_bulk(test_state *state);

uint64_t state_bytes(const test_state *state);

/* Like real weights, the bytes are part noise and part compressible. */
void state_fill(const test_state *state, int64_t seed);
bool state_holds(const test_state *state, int64_t seed);

void state_free(test_state *state);

#endif

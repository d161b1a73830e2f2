/* The tensors and the side file of a step, of which every byte follows from a seed. */
#ifndef CKPTD_TESTS_CRASH_STATE_H
#define CKPTD_TESTS_CRASH_STATE_H

#include "ckptd.h"
#include "tests/crash/control.h"

enum { TENSORS = 5, SMALL_BYTES = 4096, LARGE_BYTES = 10 << 20, SIDE_BYTES = 32 };

typedef struct state {
    ckptd_tensor tensors[TENSORS];
    uint64_t shapes[TENSORS];
    uint64_t offsets[TENSORS];
    uint64_t extents[TENSORS];
    char side[SIDE_BYTES];
    size_t size_bytes;
    uint64_t words[(SMALL_BYTES + LARGE_BYTES) / sizeof(uint64_t)];
} state;

/* What was last saved, or checked. It is static, so that the test's own allocations are not among
 * those that fail. */
extern state expected;

/* A state is a few KiB, but about 10 MiB at the steps that end in 9. */
bool state_is_large(int64_t step);

/* A step's own seed is its number. With seed 0, every bit is set. */
void state_make(state *made, int64_t step, uint64_t seed);

#endif

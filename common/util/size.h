/* Sizes and checked arithmetic. */
#ifndef CKPTD_UTIL_SIZE_H
#define CKPTD_UTIL_SIZE_H

#include <stdbool.h>
#include <stdint.h>

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)

/* Every integer in a file or message is below this, so that a double holds it exactly. */
#define COUNT_LIMIT UINT64_C(1000000000000000)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* -1, 0 or 1, for qsort. */
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static inline uint64_t size_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t size_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t size_div_up(uint64_t size, uint64_t unit)
{
    return size / unit + (size % unit != 0);
}

static inline uint64_t size_round_up(uint64_t size, uint64_t unit)
{
    return size_div_up(size, unit) * unit;
}

/* Whether [offset, offset + size) lies within [0, whole). It cannot overflow. */
static inline bool size_fits(uint64_t offset, uint64_t size, uint64_t whole)
{
    return offset <= whole && size <= whole - offset;
}

#endif

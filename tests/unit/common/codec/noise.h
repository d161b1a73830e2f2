/* Repeatable random numbers (SplitMix64). */
#ifndef CKPTD_TESTS_UNIT_COMMON_CODEC_NOISE_H
#define CKPTD_TESTS_UNIT_COMMON_CODEC_NOISE_H

#include <stddef.h>
#include <stdint.h>

static inline uint64_t noise_next(uint64_t *state)
{
    uint64_t z = *state += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return z ^ z >> 31;
}

static inline void noise_fill(uint8_t *bytes, size_t size, uint64_t seed)
{
    for (size_t i = 0; i < size; i++) {
        bytes[i] = (uint8_t)noise_next(&seed);
    }
}

#endif

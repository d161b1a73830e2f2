/* A step moves 64 numbers in `width` vectors. Parting even bytes from odd ones log2(width) times
 * leaves the planes. */
#include "common/codec/simd/planes.h"

#include <immintrin.h>
#include <string.h>

#define STEP 64

typedef uint8_t bytes64 __attribute__((vector_size(STEP)));

static const bytes64 counting = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
                                 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47,
                                 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63};

ALWAYS_INLINE __m512i pick(__m512i a, __m512i b, bytes64 places)
{
    return _mm512_permutex2var_epi8(a, (__m512i)places, b);
}

ALWAYS_INLINE void unzip(size_t width, __m512i v[])
{
    __m512i next[PLANES_MAX];
    for (size_t i = 0; i < width / 2; i++) {
        next[i] = pick(v[2 * i], v[2 * i + 1], counting * 2);
        next[i + width / 2] = pick(v[2 * i], v[2 * i + 1], counting * 2 + 1);
    }
    for (size_t i = 0; i < width; i++) {
        v[i] = next[i];
    }
}

ALWAYS_INLINE void zip(size_t width, __m512i v[])
{
    const bytes64 in_turn = counting / 2 + counting % 2 * STEP;
    __m512i next[PLANES_MAX];
    for (size_t i = 0; i < width / 2; i++) {
        next[2 * i] = pick(v[i], v[i + width / 2], in_turn);
        next[2 * i + 1] = pick(v[i], v[i + width / 2], in_turn + STEP / 2);
    }
    for (size_t i = 0; i < width; i++) {
        v[i] = next[i];
    }
}

/* For each byte: a << bits | b >> (8 - bits). */
ALWAYS_INLINE __m512i shift_in(__m512i a, __m512i b, unsigned bits)
{
    const __m512i low_bits = _mm512_set1_epi8((char)((1 << bits) - 1));
    const __m512i from_a = _mm512_sllv_epi16(a, _mm512_set1_epi16((short)bits));
    const __m512i from_b = _mm512_srlv_epi16(b, _mm512_set1_epi16((short)(8 - bits)));
    return (from_a & ~low_bits) | (from_b & low_bits);
}

ALWAYS_INLINE void split(size_t width, bool rotated, const uint8_t *numbers,
                         uint8_t *const planes[], size_t at, size_t end)
{
    uint8_t *targets[PLANES_MAX];
    memcpy(targets, planes, width * sizeof(*targets));
    for (; at < end; at += STEP) {
        __m512i v[PLANES_MAX];
        for (size_t p = 0; p < width; p++) {
            v[p] = _mm512_loadu_si512(numbers + at * width + p * STEP);
        }
        for (int round = 0; round < __builtin_ctzl(width); round++) {
            unzip(width, v);
        }
        if (rotated) {
            const __m512i high = v[width - 1];
            v[width - 1] = shift_in(high, v[width - 2], 1);
            v[width - 2] = shift_in(v[width - 2], high, 1);
        }
        for (size_t p = 0; p < width; p++) {
            _mm512_storeu_si512(targets[p] + at, v[p]);
        }
    }
}

ALWAYS_INLINE void merge(size_t width, bool rotated, const uint8_t *const planes[],
                         uint8_t *numbers, size_t at, size_t end)
{
    const uint8_t *sources[PLANES_MAX];
    memcpy(sources, planes, width * sizeof(*sources));
    for (; at < end; at += STEP) {
        __m512i v[PLANES_MAX];
        for (size_t p = 0; p < width; p++) {
            v[p] = _mm512_loadu_si512(sources[p] + at);
        }
        if (rotated) {
            const __m512i high = v[width - 1];
            v[width - 1] = shift_in(v[width - 2], high, 7);
            v[width - 2] = shift_in(high, v[width - 2], 7);
        }
        for (int round = 0; round < __builtin_ctzl(width); round++) {
            zip(width, v);
        }
        for (size_t p = 0; p < width; p++) {
            _mm512_storeu_si512(numbers + at * width + p * STEP, v[p]);
        }
    }
}

void planes_split_avx512(planes_layout layout, const uint8_t *numbers, uint8_t *const planes[],
                         size_t first, size_t end)
{
    const size_t tail = end - (end - first) % STEP;
    PLANES_SPECIALIZE(layout, split, numbers, planes, first, tail);
    if (tail < end) {
        planes_split_portable(layout, numbers, planes, tail, end);
    }
}

void planes_merge_avx512(planes_layout layout, const uint8_t *const planes[], uint8_t *numbers,
                         size_t first, size_t end)
{
    const size_t tail = end - (end - first) % STEP;
    PLANES_SPECIALIZE(layout, merge, planes, numbers, first, tail);
    if (tail < end) {
        planes_merge_portable(layout, planes, numbers, tail, end);
    }
}

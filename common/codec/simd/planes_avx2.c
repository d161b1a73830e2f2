/* A step moves 32 numbers: 16 in the low halves of `width` vectors and 16 in the high halves, so no
 * shuffle crosses halves. Parting even bytes from odd ones log2(width) times leaves the planes. */
#include "common/codec/simd/planes.h"

#include <immintrin.h>
#include <string.h>

#define STEP 32
#define HALF 16

ALWAYS_INLINE void unzip(size_t width, __m256i v[])
{
    const __m256i low_bytes = _mm256_set1_epi16(0x00ff);
    __m256i next[PLANES_MAX];
    for (size_t i = 0; i < width / 2; i++) {
        const __m256i a = v[2 * i];
        const __m256i b = v[2 * i + 1];
        next[i] = _mm256_packus_epi16(a & low_bytes, b & low_bytes);
        next[i + width / 2] = _mm256_packus_epi16(_mm256_srli_epi16(a, 8), _mm256_srli_epi16(b, 8));
    }
    for (size_t i = 0; i < width; i++) {
        v[i] = next[i];
    }
}

ALWAYS_INLINE void zip(size_t width, __m256i v[])
{
    __m256i next[PLANES_MAX];
    for (size_t i = 0; i < width / 2; i++) {
        next[2 * i] = _mm256_unpacklo_epi8(v[i], v[i + width / 2]);
        next[2 * i + 1] = _mm256_unpackhi_epi8(v[i], v[i + width / 2]);
    }
    for (size_t i = 0; i < width; i++) {
        v[i] = next[i];
    }
}

/* For each byte: a << 1 | b >> 7. */
ALWAYS_INLINE __m256i shift_left_from(__m256i a, __m256i b)
{
    return _mm256_add_epi8(a, a) | (_mm256_srli_epi16(b, 7) & _mm256_set1_epi8(1));
}

/* For each byte: a >> 1 | b << 7. */
ALWAYS_INLINE __m256i shift_right_from(__m256i a, __m256i b)
{
    const __m256i low_bits = _mm256_set1_epi8(0x7f);
    return (_mm256_srli_epi16(a, 1) & low_bits) | (_mm256_slli_epi16(b, 7) & ~low_bits);
}

ALWAYS_INLINE void split(size_t width, bool rotated, const uint8_t *numbers,
                         uint8_t *const planes[], size_t at, size_t end)
{
    uint8_t *targets[PLANES_MAX];
    memcpy(targets, planes, width * sizeof(*targets));
    for (; at < end; at += STEP) {
        __m256i v[PLANES_MAX];
        for (size_t p = 0; p < width; p++) {
            const uint8_t *low = numbers + at * width + p * HALF;
            v[p] = _mm256_loadu2_m128i((const void *)(low + width * HALF), (const void *)low);
        }
        for (int round = 0; round < __builtin_ctzl(width); round++) {
            unzip(width, v);
        }
        if (rotated) {
            const __m256i high = v[width - 1];
            v[width - 1] = shift_left_from(high, v[width - 2]);
            v[width - 2] = shift_left_from(v[width - 2], high);
        }
        for (size_t p = 0; p < width; p++) {
            _mm256_storeu_si256((void *)(targets[p] + at), v[p]);
        }
    }
}

ALWAYS_INLINE void merge(size_t width, bool rotated, const uint8_t *const planes[],
                         uint8_t *numbers, size_t at, size_t end)
{
    const uint8_t *sources[PLANES_MAX];
    memcpy(sources, planes, width * sizeof(*sources));
    for (; at < end; at += STEP) {
        __m256i v[PLANES_MAX];
        for (size_t p = 0; p < width; p++) {
            v[p] = _mm256_loadu_si256((const void *)(sources[p] + at));
        }
        if (rotated) {
            const __m256i high = v[width - 1];
            v[width - 1] = shift_right_from(high, v[width - 2]);
            v[width - 2] = shift_right_from(v[width - 2], high);
        }
        for (int round = 0; round < __builtin_ctzl(width); round++) {
            zip(width, v);
        }
        for (size_t p = 0; p < width; p++) {
            uint8_t *low = numbers + at * width + p * HALF;
            _mm256_storeu2_m128i((void *)(low + width * HALF), (void *)low, v[p]);
        }
    }
}

void planes_split_avx2(planes_layout layout, const uint8_t *numbers, uint8_t *const planes[],
                       size_t first, size_t end)
{
    const size_t tail = end - (end - first) % STEP;
    PLANES_SPECIALIZE(layout, split, numbers, planes, first, tail);
    if (tail < end) {
        planes_split_portable(layout, numbers, planes, tail, end);
    }
}

void planes_merge_avx2(planes_layout layout, const uint8_t *const planes[], uint8_t *numbers,
                       size_t first, size_t end)
{
    const size_t tail = end - (end - first) % STEP;
    PLANES_SPECIALIZE(layout, merge, planes, numbers, first, tail);
    if (tail < end) {
        planes_merge_portable(layout, planes, numbers, tail, end);
    }
}

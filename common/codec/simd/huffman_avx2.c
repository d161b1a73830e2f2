#include <immintrin.h>

#include "common/codec/simd/huffman_read_inline.h"
#include "common/codec/simd/huffman_write_inline.h"

#define STEP 32

bool huffman_read_avx2(const huffman_code *code, huffman_table *table, const uint8_t *bytes,
                       const size_t sizes[HUFFMAN_STREAMS], uint8_t *values, size_t count)
{
    return huffman_read_inline(code, table, bytes, sizes, values, count);
}

uint8_t *huffman_write_avx2(const huffman_code *code, const uint8_t *values, size_t count,
                            uint8_t *out)
{
    return huffman_finish((bit_writer){.next = out}, code, values, count);
}

/* A set of bytes. A value's low four bits pick the row, and the next three the bit in it. */
typedef struct value_set {
    __m256i low_rows;  /* values under 128 */
    __m256i high_rows; /* the rest */
} value_set;

static inline value_set set_of(const bool seen[HUFFMAN_VALUES])
{
    __m128i rows[2] = {_mm_setzero_si128(), _mm_setzero_si128()};
    for (size_t bit = 8; bit-- > 0;) {
        for (size_t half = 0; half < 2; half++) {
            rows[half] = _mm_slli_epi16(rows[half], 1) |
                         _mm_loadu_si128((const void *)(seen + 128 * half + 16 * bit));
        }
    }
    return (value_set){_mm256_broadcastsi128_si256(rows[0]), _mm256_broadcastsi128_si256(rows[1])};
}

/* Not zero in each byte whose value is outside the set. */
static inline __m256i outside(value_set set, const uint8_t *values)
{
    const __m256i v = _mm256_loadu_si256((const void *)values);
    const __m256i rows = _mm256_shuffle_epi8(set.low_rows, v) |
                         _mm256_shuffle_epi8(set.high_rows, v ^ _mm256_set1_epi8(-128));
    const __m256i bits = _mm256_set1_epi64x((long long)0x8040201008040201);
    return ~rows & _mm256_shuffle_epi8(bits, _mm256_srli_epi16(v, 4) & _mm256_set1_epi8(7));
}

void huffman_mark_avx2(const uint8_t *values, size_t count, bool seen[HUFFMAN_VALUES])
{
    value_set set = set_of(seen);
    size_t at = 0;
    for (; count - at >= 2 * STEP; at += 2 * STEP) {
        const __m256i fresh = outside(set, values + at) | outside(set, values + at + STEP);
        if (!_mm256_testz_si256(fresh, fresh)) {
            huffman_mark_portable(values + at, 2 * STEP, seen);
            set = set_of(seen);
        }
    }
    huffman_mark_portable(values + at, count - at, seen);
}

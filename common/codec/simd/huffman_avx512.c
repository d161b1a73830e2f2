/* Vectors look up 64 values at once and join their codes into fields of eight values, or of four
 * where eight would be too long. Scalar code then strings the fields together. */
#include <immintrin.h>

#include "common/codec/simd/huffman_write_inline.h"

#define STEP 64
#define LANES 8
#define BATCH 512

typedef struct byte_table {
    __m512i quarters[4];
} byte_table;

typedef struct fields {
    __m512i codes;
    __m512i lengths;
} fields;

typedef struct field_list {
    _Alignas(64) uint64_t codes[BATCH / 4];
    uint64_t lengths[BATCH / 4];
} field_list;

static inline byte_table load_table(const uint8_t bytes[HUFFMAN_VALUES])
{
    return (byte_table){{_mm512_loadu_si512(bytes), _mm512_loadu_si512(bytes + 64),
                         _mm512_loadu_si512(bytes + 128), _mm512_loadu_si512(bytes + 192)}};
}

static inline __m512i look_up(const byte_table *table, __m512i values)
{
    return _mm512_mask_blend_epi8(
        _mm512_movepi8_mask(values),
        _mm512_permutex2var_epi8(table->quarters[0], values, table->quarters[1]),
        _mm512_permutex2var_epi8(table->quarters[2], values, table->quarters[3]));
}

/* Byte `index` of each 32-bit lane. */
static inline __m512i byte_of(__m512i v, unsigned index)
{
    return _mm512_srli_epi32(v, 8 * index) & _mm512_set1_epi32(0xff);
}

/* Joins bytes `first` and `first` + 1 of each 32-bit lane. */
static inline __m512i join_pair(fields bytes, unsigned first)
{
    return _mm512_sllv_epi32(byte_of(bytes.codes, first), byte_of(bytes.lengths, first + 1)) |
           byte_of(bytes.codes, first + 1);
}

/* The low or high half of each 64-bit lane. */
static inline __m512i half_of(__m512i v, bool high)
{
    return high ? _mm512_srli_epi64(v, 32) : _mm512_maskz_mov_epi32(0x5555, v);
}

/* Joins the low or high four bytes of each 64-bit lane. */
static inline fields join_four(fields bytes, bool high)
{
    const __m512i ones = _mm512_set1_epi8(1);
    const __m512i pair_lengths = _mm512_maddubs_epi16(bytes.lengths, ones);
    const __m512i lengths = _mm512_madd_epi16(pair_lengths, _mm512_set1_epi16(1));
    const __m512i shifts = half_of(_mm512_srli_epi32(pair_lengths, 16), high);
    return (fields){_mm512_sllv_epi64(half_of(join_pair(bytes, 0), high), shifts) |
                        half_of(join_pair(bytes, 2), high),
                    half_of(lengths, high)};
}

static inline void store_interleaved(uint64_t *to, __m512i even, __m512i odd)
{
    const __m512i first = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
    const __m512i second = _mm512_setr_epi64(4, 12, 5, 13, 6, 14, 7, 15);
    _mm512_store_si512(to, _mm512_permutex2var_epi64(even, first, odd));
    _mm512_store_si512(to + LANES, _mm512_permutex2var_epi64(even, second, odd));
}

/* Adds the fields for 64 values at `used`, and returns how many they are. */
static inline size_t add_fields(field_list *list, size_t used, fields bytes)
{
    const fields low = join_four(bytes, false);
    const fields high = join_four(bytes, true);
    const __m512i lengths = _mm512_add_epi64(low.lengths, high.lengths);
    if (_mm512_cmpgt_epu64_mask(lengths, _mm512_set1_epi64(BITS_FIELD_MAX)) != 0) {
        store_interleaved(list->codes + used, low.codes, high.codes);
        store_interleaved(list->lengths + used, low.lengths, high.lengths);
        return 2 * LANES;
    }
    _mm512_store_si512(list->codes + used, _mm512_sllv_epi64(low.codes, high.lengths) | high.codes);
    _mm512_store_si512(list->lengths + used, lengths);
    return LANES;
}

uint8_t *huffman_write_avx512(const huffman_code *code, const uint8_t *values, size_t count,
                              uint8_t *out)
{
    const byte_table codes = load_table(code->codes);
    const byte_table lengths = load_table(code->lengths);
    bit_writer writer = {.next = out};
    field_list list;
    for (; count >= BATCH; count -= BATCH) {
        size_t used = 0;
        for (size_t at = count - BATCH; at < count; at += STEP) {
            const __m512i v = _mm512_loadu_si512(values + at);
            used += add_fields(&list, used, (fields){look_up(&codes, v), look_up(&lengths, v)});
        }
        for (; used > 0; used -= LANES) {
#pragma GCC unroll 8
            for (size_t i = 1; i <= LANES; i++) {
                bits_put(&writer, list.codes[used - i], list.lengths[used - i]);
            }
        }
    }
    return huffman_finish(writer, code, values, count);
}

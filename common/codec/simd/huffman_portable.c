#include "common/codec/simd/huffman_read_inline.h"
#include "common/codec/simd/huffman_write_inline.h"

bool huffman_read_portable(const huffman_code *code, huffman_table *table, const uint8_t *bytes,
                           const size_t sizes[HUFFMAN_STREAMS], uint8_t *values, size_t count)
{
    return huffman_read_inline(code, table, bytes, sizes, values, count);
}

uint8_t *huffman_write_portable(const huffman_code *code, const uint8_t *values, size_t count,
                                uint8_t *out)
{
    return huffman_finish((bit_writer){.next = out}, code, values, count);
}

void huffman_mark_portable(const uint8_t *values, size_t count, bool seen[HUFFMAN_VALUES])
{
#pragma GCC unroll 8
    for (size_t i = 0; i < count; i++) {
        seen[values[i]] = true;
    }
}

/* The scalar Huffman loop, compiled for the instruction set of the file that includes this. */
#ifndef CKPTD_CODEC_SIMD_HUFFMAN_WRITE_INLINE_H
#define CKPTD_CODEC_SIMD_HUFFMAN_WRITE_INLINE_H

#include "common/codec/huffman/bits.h"
#include "common/codec/huffman/huffman.h"

#define VALUES_PER_FIELD (BITS_FIELD_MAX / HUFFMAN_BITS_MAX)

static inline void huffman_put_field(bit_writer *out, const huffman_code *code,
                                     const uint8_t *values, size_t count)
{
    uint64_t field = 0;
    uint64_t length = 0;
    for (size_t i = 0; i < count; i++) {
        field = field << code->lengths[values[i]] | code->codes[values[i]];
        length += code->lengths[values[i]];
    }
    bits_put(out, field, length);
}

/* A stream is read backwards, so the last value goes first. */
static inline uint8_t *huffman_finish(bit_writer out, const huffman_code *code,
                                      const uint8_t *values, size_t count)
{
    for (; count >= VALUES_PER_FIELD; count -= VALUES_PER_FIELD) {
        huffman_put_field(&out, code, values + count - VALUES_PER_FIELD, VALUES_PER_FIELD);
    }
    huffman_put_field(&out, code, values, count);
    return bits_end_marked(&out);
}

#endif

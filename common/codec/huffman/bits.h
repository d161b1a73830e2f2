/* Bits as zstd orders them: each field goes above the last, in little-endian bytes. */
#ifndef CKPTD_CODEC_HUFFMAN_BITS_H
#define CKPTD_CODEC_HUFFMAN_BITS_H

#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are moved as they are");

#define BITS_FIELD_MAX 56

/* A writer may overwrite this much after the end of what it has written. */
#define BITS_SLACK_BYTES 8

typedef struct bit_writer {
    uint8_t *next;
    uint64_t held;      /* the bits of the byte at `next` */
    uint64_t held_bits; /* under 8 */
} bit_writer;

/* `value` has no bit set beyond `length`, which is at most BITS_FIELD_MAX. */
static inline void bits_put(bit_writer *out, uint64_t value, uint64_t length)
{
    const uint64_t held = out->held | value << out->held_bits;
    const uint64_t total = out->held_bits + length;
    memcpy(out->next, &held, sizeof held);
    out->next += total / 8;
    out->held = held >> (total & 56);
    out->held_bits = total % 8;
}

/* Where the next whole byte goes. */
static inline uint8_t *bits_end(const bit_writer *out)
{
    return out->next + (out->held_bits > 0);
}

/* Ends a stream that is read backwards: its highest set bit shows where to start. */
static inline uint8_t *bits_end_marked(bit_writer *out)
{
    bits_put(out, 1, 1);
    return bits_end(out);
}

/* Whole numbers of up to eight bytes. */
static inline uint8_t *bits_put_bytes(uint8_t *out, uint64_t number, size_t size)
{
    memcpy(out, &number, size);
    return out + size;
}

static inline uint64_t bits_get_bytes(const uint8_t *bytes, size_t size)
{
    uint64_t number = 0;
    memcpy(&number, bytes, size);
    return number;
}

static inline unsigned bits_log2(unsigned value)
{
    return 31 - (unsigned)__builtin_clz(value);
}

#endif

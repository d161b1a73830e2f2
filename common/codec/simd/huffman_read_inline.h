/* The Huffman decoder, compiled for the instruction set of the file that includes this. One look-up
 * yields up to six values, where libzstd's yields two. */
#ifndef CKPTD_CODEC_SIMD_HUFFMAN_READ_INLINE_H
#define CKPTD_CODEC_SIMD_HUFFMAN_READ_INLINE_H

#include "common/codec/huffman/bits.h"
#include "common/codec/huffman/huffman.h"
#include "common/codec/simd/planes.h"
#include "common/util/size.h"

/* A table entry has the bits used in its lowest byte, then the values, and their number on top. */
#define ENTRY_VALUES_MAX 6
#define ENTRY_VALUES UINT64_C(0x00ffffffffffff00)
#define ENTRY_COUNT_SHIFT 56

/* A round is the look-ups that one load of the stream can feed. */
#define ROUND_LOOKUPS (BITS_FIELD_MAX / HUFFMAN_BITS_MAX)
#define ROUND_BITS_MAX (ROUND_LOOKUPS * HUFFMAN_BITS_MAX)
#define ROUND_VALUES_MAX (ROUND_LOOKUPS * ENTRY_VALUES_MAX)

typedef struct cursor {
    size_t bit; /* the unread bits end here, counting from the start of the first stream */
    size_t first_bit;
    uint8_t *out;
    uint8_t *out_end;
} cursor;

ALWAYS_INLINE uint64_t prepend(uint64_t head, uint64_t rest)
{
    return head + ((rest & ENTRY_VALUES) << 8) + (rest & ~ENTRY_VALUES);
}

/* The table for `bits` bits starts at entry 2^bits, and is made from those for fewer. Every value
 * but an entry's last takes at least two of the bits, which keeps it to ENTRY_VALUES_MAX. */
ALWAYS_INLINE void fill_level(uint64_t *tables, size_t bits, const huffman_code *code,
                              const uint8_t *values, size_t used)
{
    memset(tables + (1U << bits), 0, sizeof *tables * size_min(1U << bits, used));
    for (size_t v = 0; v < used; v++) {
        const size_t length = code->lengths[values[v]];
        if (length > bits) {
            continue;
        }
        const size_t span = (size_t)1 << (bits - length);
        const uint64_t head = length | (uint64_t)values[v] << 8 | UINT64_C(1) << ENTRY_COUNT_SHIFT;
        uint64_t *restrict entries = tables + (1U << bits) + code->codes[values[v]] * span;
        if (length > 1 || span == 1) {
            const uint64_t *restrict rest = tables + span;
            for (size_t i = 0; i < span; i++) {
                entries[i] = prepend(head, rest[i]);
            }
        } else {
            const uint64_t *restrict rest = tables + span / 2;
            for (size_t i = 0; i < span / 2; i++) {
                entries[2 * i] = entries[2 * i + 1] = prepend(head, rest[i]);
            }
        }
    }
}

ALWAYS_INLINE const uint64_t *fill_table(huffman_table *table, const huffman_code *code)
{
    uint8_t values[HUFFMAN_VALUES];
    size_t used = 0;
    for (size_t value = 0; value < HUFFMAN_VALUES; value++) {
        values[used] = (uint8_t)value;
        used += code->lengths[value] != 0;
    }
    for (size_t bits = 0; bits <= HUFFMAN_BITS_MAX; bits++) {
        if (bits != HUFFMAN_BITS_MAX - 1) { /* nothing is made from that one */
            fill_level(table->entries, bits, code, values, used);
        }
    }
    return table->entries + (1U << HUFFMAN_BITS_MAX);
}

/* At least 56 of the bits before `bit`, the nearest on top. */
ALWAYS_INLINE uint64_t peek(const uint8_t *bytes, size_t bit)
{
    uint64_t window = 0;
    memcpy(&window, bytes + (bit + 7) / 8 - sizeof window, sizeof window);
    return window << (-bit % 8);
}

/* How many rounds stay within the stream and the output, whatever the bits are. */
ALWAYS_INLINE size_t safe_rounds(const cursor *at)
{
    const size_t room = (size_t)(at->out_end - at->out);
    return size_min((at->bit - at->first_bit) / ROUND_BITS_MAX,
                    (room - size_min(room, sizeof(uint64_t))) / ROUND_VALUES_MAX);
}

ALWAYS_INLINE void run_rounds(const uint64_t *entries, const uint8_t *bytes, cursor at[],
                              size_t streams, size_t rounds)
{
    uint8_t *outs[HUFFMAN_STREAMS];
    uint64_t windows[HUFFMAN_STREAMS];
    for (size_t s = 0; s < streams; s++) {
        outs[s] = at[s].out;
    }
    for (; rounds > 0; rounds--) {
        for (size_t s = 0; s < streams; s++) {
            windows[s] = peek(bytes, at[s].bit) | 1; /* this bit's rise counts those used */
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < ROUND_LOOKUPS; i++) {
            for (size_t s = 0; s < streams; s++) {
                const uint64_t entry = entries[windows[s] >> (64 - HUFFMAN_BITS_MAX)];
                const uint64_t values = entry >> 8 | entry << 56;
                windows[s] <<= entry % 64;
                memcpy(outs[s], &values, sizeof values);
                outs[s] += entry >> ENTRY_COUNT_SHIFT;
            }
        }
        for (size_t s = 0; s < streams; s++) {
            at[s].bit -= (size_t)__builtin_ctzll(windows[s]);
        }
    }
    for (size_t s = 0; s < streams; s++) {
        at[s].out = outs[s];
    }
}

/* Goes on with these streams side by side, until one of them nears an end. */
ALWAYS_INLINE void run_together(const uint64_t *entries, const uint8_t *bytes, cursor at[],
                                size_t streams)
{
    for (;;) {
        size_t rounds = SIZE_MAX;
        for (size_t s = 0; s < streams; s++) {
            rounds = size_min(rounds, safe_rounds(&at[s]));
        }
        if (rounds == 0) {
            return;
        }
        run_rounds(entries, bytes, at, streams, rounds);
    }
}

/* The last values, one by one. They must use up the stream exactly. */
ALWAYS_INLINE bool finish_stream(const uint64_t *entries, const huffman_code *code,
                                 const uint8_t *bytes, cursor at)
{
    while (at.out < at.out_end) {
        const uint64_t entry = entries[peek(bytes, at.bit) >> (64 - HUFFMAN_BITS_MAX)];
        const uint8_t value = (uint8_t)(entry >> 8);
        if (code->lengths[value] > at.bit - at.first_bit) {
            return false;
        }
        at.bit -= code->lengths[value];
        *at.out++ = value;
    }
    return at.bit == at.first_bit;
}

ALWAYS_INLINE bool huffman_read_inline(const huffman_code *code, huffman_table *table,
                                       const uint8_t *bytes, const size_t sizes[HUFFMAN_STREAMS],
                                       uint8_t *values, size_t count)
{
    const size_t each = size_div_up(count, HUFFMAN_STREAMS);
    cursor at[HUFFMAN_STREAMS];
    for (size_t s = 0, start = 0; s < HUFFMAN_STREAMS; start += sizes[s++]) {
        const size_t last = start + sizes[s] - 1;
        if (sizes[s] == 0 || bytes[last] == 0) {
            return false;
        }
        at[s] =
            (cursor){8 * last + bits_log2(bytes[last]), 8 * start,
                     values + size_min(s * each, count), values + size_min((s + 1) * each, count)};
    }
    const uint64_t *entries = fill_table(table, code);
    run_together(entries, bytes, at, HUFFMAN_STREAMS);
    for (size_t s = 0; s < HUFFMAN_STREAMS; s++) {
        run_together(entries, bytes, &at[s], 1);
        if (!finish_stream(entries, code, bytes, at[s])) {
            return false;
        }
    }
    return true;
}

#endif

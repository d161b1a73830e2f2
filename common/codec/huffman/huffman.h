/* Huffman codes for bytes, in the form that zstd gives them (RFC 8878, section 4.2). */
#ifndef CKPTD_CODEC_HUFFMAN_HUFFMAN_H
#define CKPTD_CODEC_HUFFMAN_HUFFMAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HUFFMAN_VALUES 256
#define HUFFMAN_BITS_MAX 11
#define HUFFMAN_STREAMS 4

typedef struct huffman_code {
    /* The longest codes have the lowest numbers, so every code is a number under 256. */
    _Alignas(64) uint8_t codes[HUFFMAN_VALUES];
    uint8_t lengths[HUFFMAN_VALUES]; /* in bits; 0 for a value that has no code */
} huffman_code;

/* The best code for the values whose count is not 0. At least two must be so, and the counts must
 * sum to less than 2^24. */
void huffman_build(huffman_code *code, const uint32_t counts[HUFFMAN_VALUES]);

/* Writes the code's tree description, using up to 256 bytes. Returns its end, or NULL if zstd has
 * no form for it. */
uint8_t *huffman_describe(const huffman_code *code, uint8_t *out);

/* Reads an untrusted description that lists its weights plainly, and returns its end. Any other
 * gives NULL. */
const uint8_t *huffman_parse(huffman_code *code, const uint8_t *in, const uint8_t *end);

/* Writes one stream and returns its end. Each value must have a code. `out` has room for
 * HUFFMAN_BITS_MAX bits a value, one byte, and BITS_SLACK_BYTES. */
typedef uint8_t *huffman_write_fn(const huffman_code *code, const uint8_t *values, size_t count,
                                  uint8_t *out);

/* Sets seen[v] for every value v that occurs. It is quickest when the common ones are set. */
typedef void huffman_mark_fn(const uint8_t *values, size_t count, bool seen[HUFFMAN_VALUES]);

/* Scratch memory for reading. */
typedef struct huffman_table {
    _Alignas(64) uint64_t entries[2 << HUFFMAN_BITS_MAX];
} huffman_table;

/* Reads untrusted streams that lie back to back, each holding its quarter of the values, and
 * returns whether they do so exactly. The eight bytes before `bytes` must be readable. */
typedef bool huffman_read_fn(const huffman_code *code, huffman_table *table, const uint8_t *bytes,
                             const size_t sizes[HUFFMAN_STREAMS], uint8_t *values, size_t count);

huffman_read_fn huffman_read_portable, huffman_read_avx2;
huffman_write_fn huffman_write_portable, huffman_write_avx2, huffman_write_avx512;
huffman_mark_fn huffman_mark_portable, huffman_mark_avx2;

#endif

/* Writes zstd frames without libzstd, which would count every byte before coding it, and has no
 * vector code for either step.
 *
 * Each part of the plane gets a Huffman code made from a sample, and is written in four streams. A
 * part with one value becomes a run. One that does not shrink, or whose code zstd cannot describe,
 * is stored raw. */
#include "common/codec/entropy.h"

#include <assert.h>
#include <string.h>

#include "common/codec/forecast.h"
#include "common/codec/huffman/bits.h"
#include "common/codec/huffman/frame.h"

/* A value that the sample missed counts as this fraction of one that it met once. */
#define MISSED_SHARE 4

/* The counts come from a sample, but exactly the values that occur get one. Returns how many. */
static size_t estimate_counts(const kernels *set, const uint8_t *values, size_t count,
                              uint32_t counts[HUFFMAN_VALUES])
{
    bool seen[HUFFMAN_VALUES];
    forecast_values(values, count, counts);
    for (size_t value = 0; value < HUFFMAN_VALUES; value++) {
        seen[value] = counts[value] != 0;
    }
    set->huffman_mark(values, count, seen);
    size_t used = 0;
    for (size_t value = 0; value < HUFFMAN_VALUES; value++) {
        counts[value] = counts[value] * MISSED_SHARE + seen[value];
        used += seen[value];
    }
    return used;
}

static uint8_t *put_streams(const kernels *set, const huffman_code *code, const uint8_t *values,
                            size_t count, uint8_t *sizes)
{
    const size_t each = size_div_up(count, HUFFMAN_STREAMS);
    uint8_t *out = sizes + (HUFFMAN_STREAMS - 1) * STREAM_SIZE_BYTES;
    for (size_t i = 0; i < HUFFMAN_STREAMS - 1; i++, values += each, count -= each) {
        uint8_t *end = set->huffman_write(code, values, each, out);
        sizes = bits_put_bytes(sizes, (size_t)(end - out), STREAM_SIZE_BYTES);
        out = end;
    }
    return set->huffman_write(code, values, count, out);
}

/* Returns the size of a coded part's content, or `count` or more if coding is of no use. */
static size_t put_coded(const kernels *set, const uint32_t counts[HUFFMAN_VALUES],
                        const uint8_t *values, size_t count, uint8_t *out)
{
    huffman_code code;
    huffman_build(&code, counts);
    uint8_t *literals = out + LITERALS_HEADER_BYTES;
    uint8_t *end = huffman_describe(&code, literals);
    if (end == NULL) {
        return count;
    }
    end = put_streams(set, &code, values, count, end);
    bits_put_bytes(out, literals_header(count, (size_t)(end - literals)), LITERALS_HEADER_BYTES);
    *end++ = 0; /* the number of matches */
    return (size_t)(end - out);
}

static uint8_t *put_part(const kernels *set, const uint8_t *values, size_t count, bool is_last,
                         uint8_t *header)
{
    uint8_t *content = header + PART_HEADER_BYTES;
    size_t size = count;
    if (count >= PART_CODED_MIN_BYTES) {
        uint32_t counts[HUFFMAN_VALUES];
        if (estimate_counts(set, values, count, counts) == 1) {
            bits_put_bytes(header, part_header(PART_RUN, count, is_last), PART_HEADER_BYTES);
            return bits_put_bytes(content, values[0], 1);
        }
        size = size_min(count, put_coded(set, counts, values, count, content));
    }
    if (size == count) {
        memcpy(content, values, count);
    }
    const part_type type = size == count ? PART_RAW : PART_CODED;
    bits_put_bytes(header, part_header(type, size, is_last), PART_HEADER_BYTES);
    return content + size;
}

size_t entropy_encode(const kernels *set, const uint8_t *plane, size_t count, uint8_t *frame)
{
    assert(count > 0);
    frame_put_header(frame, count);
    uint8_t *out = frame + FRAME_HEADER_BYTES;
    for (size_t at = 0; at < count; at += PART_MAX_BYTES) {
        const size_t size = size_min(PART_MAX_BYTES, count - at);
        out = put_part(set, plane + at, size, at + size == count, out);
    }
    return (size_t)(out - frame);
}

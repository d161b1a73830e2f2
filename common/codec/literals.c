#include "common/codec/literals.h"

#include <string.h>

#include "common/codec/huffman/bits.h"
#include "common/codec/huffman/frame.h"

#define SIZES_BYTES ((HUFFMAN_STREAMS - 1) * STREAM_SIZE_BYTES)

_Static_assert(FRAME_HEADER_BYTES >= sizeof(uint64_t), "the streams' reader looks behind them");

/* Takes the content of a coded part. */
static bool decode_part(const kernels *set, huffman_table *table, const uint8_t *in, size_t size,
                        uint8_t *values, size_t count)
{
    if (count < PART_CODED_MIN_BYTES || size <= LITERALS_HEADER_BYTES || size >= count) {
        return false;
    }
    const uint8_t *end = in + size - 1;
    if (*end != 0 || bits_get_bytes(in, LITERALS_HEADER_BYTES) !=
                         literals_header(count, size - LITERALS_HEADER_BYTES - 1)) {
        return false;
    }
    huffman_code code;
    in = huffman_parse(&code, in + LITERALS_HEADER_BYTES, end);
    if (in == NULL || end - in < SIZES_BYTES) {
        return false;
    }
    size_t sizes[HUFFMAN_STREAMS];
    size_t left = (size_t)(end - in) - SIZES_BYTES;
    for (size_t s = 0; s < HUFFMAN_STREAMS - 1; s++, in += STREAM_SIZE_BYTES) {
        sizes[s] = bits_get_bytes(in, STREAM_SIZE_BYTES);
        if (sizes[s] > left) {
            return false;
        }
        left -= sizes[s];
    }
    sizes[HUFFMAN_STREAMS - 1] = left;
    return set->huffman_read(&code, table, in, sizes, values, count);
}

bool literals_decode(const kernels *set, huffman_table *table, const uint8_t *frame, size_t size,
                     uint8_t *plane, size_t count)
{
    uint8_t expected[FRAME_HEADER_BYTES];
    frame_put_header(expected, count);
    if (count == 0 || size < sizeof expected || memcmp(frame, expected, sizeof expected) != 0) {
        return false;
    }
    size_t at = sizeof expected;
    for (size_t done = 0; done < count; done += PART_MAX_BYTES) {
        if (size - at < PART_HEADER_BYTES) {
            return false;
        }
        const size_t values = size_min(PART_MAX_BYTES, count - done);
        const uint64_t header = bits_get_bytes(frame + at, PART_HEADER_BYTES);
        const size_t part_size = header >> 3;
        at += PART_HEADER_BYTES;
        if (header != part_header(PART_CODED, part_size, done + values == count) ||
            part_size > size - at ||
            !decode_part(set, table, frame + at, part_size, plane + done, values)) {
            return false;
        }
        at += part_size;
    }
    return at == size;
}

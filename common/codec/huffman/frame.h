/* The zstd frames that the encoder writes (RFC 8878, section 3.1.1): literals and no matches. */
#ifndef CKPTD_CODEC_HUFFMAN_FRAME_H
#define CKPTD_CODEC_HUFFMAN_FRAME_H

#include "common/util/size.h"

/* The magic number, the flags for one segment with no checksum, and the content's size. */
#define FRAME_HEADER_BYTES 9

static inline void frame_put_header(uint8_t header[FRAME_HEADER_BYTES], size_t count)
{
    const uint64_t start = 0xa0fd2fb528;
    for (size_t i = 0; i < FRAME_HEADER_BYTES; i++) {
        header[i] = (uint8_t)(i < 5 ? start >> (8 * i) : count >> (8 * (i - 5)));
    }
}

/* A part is what zstd calls a block. All but the last have PART_MAX_BYTES of content. */
#define PART_MAX_BYTES (128 * KIB)
#define PART_HEADER_BYTES 3

typedef enum part_type { PART_RAW = 0, PART_RUN = 1, PART_CODED = 2 } part_type;

static inline uint64_t part_header(part_type type, size_t size, bool is_last)
{
    return size << 3 | (uint64_t)type << 1 | is_last;
}

/* A coded part is this header, a tree description, the sizes of all streams but the last, the
 * streams, and a zero for the number of matches. */
#define LITERALS_HEADER_BYTES 5
#define STREAM_SIZE_BYTES 2

/* Fewer values do not pay for the headers. */
#define PART_CODED_MIN_BYTES 32

/* `size` covers the description, the sizes and the streams. */
static inline uint64_t literals_header(size_t count, size_t size)
{
    const uint64_t four_streams_and_a_tree = 0x0e;
    return four_streams_and_a_tree | count << 4 | size << 22;
}

#endif

/* The layout of a stored chunk, which docs/internals/codec.md specifies. The numbers are never
 * reused. */
#ifndef CKPTD_CODEC_BLOCK_H
#define CKPTD_CODEC_BLOCK_H

#include "common/codec/chunk.h"
#include "common/codec/simd/planes.h"

/* The raw size of every block but a chunk's last. */
#define BLOCK_BYTES (256 * KIB)

/* A block starts with a tag: BLOCK_VERBATIM, or its numbers' width, perhaps with BLOCK_ROTATED. */
#define BLOCK_VERBATIM 0x00
#define BLOCK_ROTATED 0x10

_Static_assert(CHUNK_BYTES / BLOCK_BYTES <= CHUNK_OVERHEAD_BYTES, "each block has a one-byte tag");

/* A plane starts with one of these. */
typedef enum plane_method {
    PLANE_RAW = 0,      /* then its bytes */
    PLANE_CONSTANT = 1, /* then the one value */
    PLANE_LZ4 = 2,      /* then a length and an LZ4 block */
    PLANE_ZSTD = 3      /* then a length and a zstd frame */
} plane_method;

#define PLANE_LENGTH_BYTES 3

static inline bool plane_has_length(plane_method method)
{
    return method == PLANE_LZ4 || method == PLANE_ZSTD;
}

/* Not part of the format: blocks pass through the first-level cache in tiles of this size. */
#define TILE_BYTES (4 * KIB)

/* Scratch memory for a block's planes. The gaps keep them out of each other's cache sets. */
#define PLANE_GAP_BYTES 320

typedef struct plane_buffer {
    _Alignas(64) uint8_t bytes[BLOCK_BYTES + PLANES_MAX * PLANE_GAP_BYTES];
} plane_buffer;

static inline uint8_t *plane_buffer_at(plane_buffer *buffer, size_t width, size_t plane)
{
    return buffer->bytes + plane * (BLOCK_BYTES / width + PLANE_GAP_BYTES);
}

#endif

/* Entropy coding: standard zstd frames that hold Huffman-coded literals and no matches. */
#ifndef CKPTD_CODEC_ENTROPY_H
#define CKPTD_CODEC_ENTROPY_H

#include "common/codec/simd/kernels.h"

/* What entropy_encode may write to. A code made from a sample can be bad for the rest. */
#define ENTROPY_ROOM_BYTES(count) ((count)*HUFFMAN_BITS_MAX / 8 + 512)

/* Codes 1 to BLOCK_BYTES bytes, which must not change meanwhile, and returns the frame's size.
 * That may be more than `count`. Every set of kernels gives the same frame. */
size_t entropy_encode(const kernels *set, const uint8_t *plane, size_t count, uint8_t *frame);

#endif

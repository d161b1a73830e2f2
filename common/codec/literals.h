/* A quick reader for the zstd frames that the encoder usually writes. */
#ifndef CKPTD_CODEC_LITERALS_H
#define CKPTD_CODEC_LITERALS_H

#include "common/codec/simd/kernels.h"

/* Decodes untrusted bytes into exactly `count`. False means only that the frame is damaged or has
 * another form, and leaves `plane` undefined: libzstd must then decide. */
bool literals_decode(const kernels *set, huffman_table *table, const uint8_t *frame, size_t size,
                     uint8_t *plane, size_t count);

#endif

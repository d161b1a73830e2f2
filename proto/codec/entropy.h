/* Entropy coding: standard zstd frames, made with as little search for matches as zstd allows. */
#ifndef CKPTD_CODEC_ENTROPY_H
#define CKPTD_CODEC_ENTROPY_H

#include <stdint.h>
#include <zstd.h>

/* NULL when memory runs out. ZSTD_freeCCtx frees it. */
ZSTD_CCtx *entropy_create(void);

/* Codes up to BLOCK_BYTES into `frame`, which has room for ZSTD_COMPRESSBOUND(count). Returns the
 * frame's size, or 0 when memory runs out. */
size_t entropy_encode(ZSTD_CCtx *zstd, const uint8_t *plane, size_t count, uint8_t *frame);

#endif

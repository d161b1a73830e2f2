/* zstd's API for supplying one's own matches may change between releases, so it is used only with
 * a static libzstd. Supplying none skips the search, and leaves Huffman-coded literals. */
#ifdef CKPTD_ZSTD_STATIC
#define ZSTD_STATIC_LINKING_ONLY
#endif

#include "proto/codec/entropy.h"

#include "proto/codec/block.h"

static const struct {
    ZSTD_cParameter name;
    int value;
} parameters[] = {
    {ZSTD_c_compressionLevel, 1},
    {ZSTD_c_minMatch, 7},
    {ZSTD_c_hashLog, 6},
#ifdef CKPTD_ZSTD_STATIC
    {ZSTD_c_blockDelimiters, ZSTD_sf_explicitBlockDelimiters},
#endif
};

ZSTD_CCtx *entropy_create(void)
{
    ZSTD_CCtx *zstd = ZSTD_createCCtx();
    for (size_t i = 0; zstd != NULL && i < COUNT_OF(parameters); i++) {
        if (ZSTD_isError(ZSTD_CCtx_setParameter(zstd, parameters[i].name, parameters[i].value))) {
            ZSTD_freeCCtx(zstd);
            return NULL;
        }
    }
    return zstd;
}

#ifdef CKPTD_ZSTD_STATIC
static size_t compress(ZSTD_CCtx *zstd, const uint8_t *plane, size_t count, uint8_t *frame)
{
    /* A sequence with no match ends a zstd block. */
    ZSTD_Sequence ends[BLOCK_BYTES / ZSTD_BLOCKSIZE_MAX];
    size_t blocks = 0;
    for (size_t at = 0; at < count; at += ZSTD_BLOCKSIZE_MAX) {
        const size_t size = size_min(ZSTD_BLOCKSIZE_MAX, count - at);
        ends[blocks++] = (ZSTD_Sequence){.litLength = (unsigned)size};
    }
    ZSTD_CCtx_reset(zstd, ZSTD_reset_session_only);
    return ZSTD_compressSequences(zstd, frame, ZSTD_COMPRESSBOUND(count), ends, blocks, plane,
                                  count);
}
#else
static size_t compress(ZSTD_CCtx *zstd, const uint8_t *plane, size_t count, uint8_t *frame)
{
    return ZSTD_compress2(zstd, frame, ZSTD_COMPRESSBOUND(count), plane, count);
}
#endif

size_t entropy_encode(ZSTD_CCtx *zstd, const uint8_t *plane, size_t count, uint8_t *frame)
{
    const size_t size = compress(zstd, plane, count, frame);
    return ZSTD_isError(size) ? 0 : size;
}

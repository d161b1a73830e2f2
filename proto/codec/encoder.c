#include <lz4.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/dtype.h"
#include "proto/codec/block.h"
#include "proto/codec/entropy.h"
#include "proto/codec/kernels.h"
#include "proto/codec/sample.h"

/* A smaller block is stored verbatim, unexamined. */
#define SPLIT_MIN_BYTES 256

/* What a method must promise, to be worth its time. A share is of the plane's raw size. */
#define ENTROPY_SHARE_MAX 0.89F
#define ENTROPY_SAVING_MIN_BYTES 128
#define LZ4_SHARE_MAX 0.95F

/* How much of a plane of integers LZ4 is tried on. */
#define TRIAL_BYTES (2 * KIB)

struct chunk_encoder {
    /* The private copy of the block. What is hashed and what is stored both come from here. */
    _Alignas(64) uint8_t block[BLOCK_BYTES];
    plane_buffer planes;
    /* The block's compressed planes, back to back. Each is smaller than it was raw. */
    uint8_t coded[ZSTD_COMPRESSBOUND(BLOCK_BYTES)];
    hash_stream hash;
    LZ4_stream_t lz4;
    const kernels *kernels;
    ZSTD_CCtx *zstd;
};

/* How a chunk's blocks are treated. */
typedef struct recipe {
    ckptd_codec codec;
    size_t width;
    bool is_float;
    bool may_rotate;
} recipe;

typedef struct coded_plane {
    plane_method method;
    const uint8_t *bytes;
    size_t size;
} coded_plane;

chunk_encoder *chunk_encoder_create(void)
{
    chunk_encoder *encoder = aligned_alloc(_Alignof(chunk_encoder), sizeof(*encoder));
    if (encoder == NULL) {
        return NULL;
    }
    encoder->kernels = kernels_best();
    encoder->zstd = entropy_create();
    if (encoder->zstd == NULL) {
        free(encoder);
        return NULL;
    }
    return encoder;
}

void chunk_encoder_free(chunk_encoder *encoder)
{
    if (encoder != NULL) {
        ZSTD_freeCCtx(encoder->zstd);
        free(encoder);
    }
}

static recipe recipe_for(ckptd_codec codec, ckptd_dtype dtype, size_t raw_size)
{
    const size_t width = dtype_scalar_size(dtype);
    if (width == 0 || raw_size % width != 0) {
        return (recipe){.codec = codec, .width = 1};
    }
    switch (dtype) {
    case CKPTD_BFLOAT16:
    case CKPTD_FLOAT32:
    case CKPTD_FLOAT64:
    case CKPTD_COMPLEX64:
    case CKPTD_COMPLEX128:
        return (recipe){.codec = codec, .width = width, .is_float = true, .may_rotate = true};
    case CKPTD_FLOAT16: /* the top byte has the whole exponent already */
    case CKPTD_COMPLEX32:
        return (recipe){.codec = codec, .width = width, .is_float = true};
    default:
        return (recipe){.codec = codec, .width = width};
    }
}

/* Returns 0 where the result would not be smaller. */
static size_t compress_lz4(chunk_encoder *encoder, const uint8_t *plane, size_t count, uint8_t *out)
{
    return (size_t)LZ4_compress_fast_extState(&encoder->lz4, (const char *)plane, (char *)out,
                                              (int)count, (int)count - 1, 1);
}

/* Counters and text repeat themselves in ways that a histogram does not show. */
static float try_lz4(chunk_encoder *encoder, const uint8_t *plane, size_t count)
{
    uint8_t out[TRIAL_BYTES];
    const size_t tried = size_min(count, TRIAL_BYTES);
    const size_t size = compress_lz4(encoder, plane + (count - tried) / 2, tried, out);
    return size == 0 ? 1 : (float)size / (float)tried;
}

static plane_method choose_method(chunk_encoder *encoder, const recipe *how, const uint8_t *plane,
                                  size_t count)
{
    const plane_forecast forecast = sample_plane(plane, count);
    if (forecast.one_value && memcmp(plane, plane + 1, count - 1) == 0) {
        return PLANE_CONSTANT;
    }
    float lz4_share = forecast.runs_share;
    if (!how->is_float) {
        const float tried = try_lz4(encoder, plane, count);
        lz4_share = tried < lz4_share ? tried : lz4_share;
    }
    const float share = forecast.entropy_share;
    if (share <= ENTROPY_SHARE_MAX && share < lz4_share &&
        (1 - share) * (float)count >= ENTROPY_SAVING_MIN_BYTES) {
        return how->codec == CKPTD_CODEC_LZ4 ? PLANE_LZ4 : PLANE_ZSTD;
    }
    return lz4_share <= LZ4_SHARE_MAX ? PLANE_LZ4 : PLANE_RAW;
}

/* The result points into `plane` or, if it was compressed, at `out`. */
static coded_plane code_plane(chunk_encoder *encoder, const recipe *how, const uint8_t *plane,
                              size_t count, uint8_t *out)
{
    const plane_method method = choose_method(encoder, how, plane, count);
    if (method == PLANE_CONSTANT) {
        return (coded_plane){method, plane, 1};
    }
    if (method != PLANE_RAW) {
        const size_t size = method == PLANE_LZ4 ? compress_lz4(encoder, plane, count, out)
                                                : entropy_encode(encoder->zstd, plane, count, out);
        if (size != 0 && PLANE_LENGTH_BYTES + size < count) {
            return (coded_plane){method, out, size};
        }
    }
    return (coded_plane){PLANE_RAW, plane, count};
}

/* Returns the size of the planes once stored. */
static size_t code_planes(chunk_encoder *encoder, const recipe *how, uint8_t *const planes[],
                          size_t count, coded_plane coded[])
{
    uint8_t *out = encoder->coded;
    size_t total = 0;
    for (size_t p = 0; p < how->width; p++) {
        coded[p] = code_plane(encoder, how, planes[p], count, out);
        total += 1 + coded[p].size;
        if (plane_has_length(coded[p].method)) {
            total += PLANE_LENGTH_BYTES;
            out += coded[p].size;
        }
    }
    return total;
}

static uint8_t *put_bytes(uint8_t *out, const uint8_t *bytes, size_t size)
{
    memcpy(out, bytes, size);
    return out + size;
}

static uint8_t *put_plane(uint8_t *out, const coded_plane *plane)
{
    *out++ = (uint8_t)plane->method;
    for (size_t i = 0; plane_has_length(plane->method) && i < PLANE_LENGTH_BYTES; i++) {
        *out++ = (uint8_t)(plane->size >> (8 * i));
    }
    return put_bytes(out, plane->bytes, plane->size);
}

/* Takes the private copy and examines it, while the next tile arrives from memory. Nothing else
 * reads `raw`. Returns whether it holds a NaN. */
static bool load_block(chunk_encoder *encoder, ckptd_dtype dtype, const uint8_t *raw, size_t size)
{
    bool has_nan = false;
    for (size_t at = 0; at < size; at += TILE_BYTES) {
        const size_t end = size_min(size, at + TILE_BYTES);
        memcpy(encoder->block + at, raw + at, end - at);
        prefetch_range(raw + end, size_min(TILE_BYTES, size - end));
        encoder->kernels->hash_update(&encoder->hash, encoder->block + at, end - at);
        has_nan = has_nan || encoder->kernels->has_nan(dtype, encoder->block + at, end - at);
    }
    return has_nan;
}

static uint8_t *store_verbatim(const chunk_encoder *encoder, size_t size, uint8_t *out)
{
    *out++ = BLOCK_VERBATIM;
    return put_bytes(out, encoder->block, size);
}

/* Stores the private copy in at most size + 1 bytes, and returns their end. */
static uint8_t *store_block(chunk_encoder *encoder, const recipe *how, size_t size, uint8_t *out)
{
    if (how->codec == CKPTD_CODEC_NONE || size < SPLIT_MIN_BYTES) {
        return store_verbatim(encoder, size, out);
    }
    const size_t count = size / how->width;
    /* A sign that hardly varies is free in the coded top plane, but takes a bit in a raw one. */
    const bool rotated =
        how->may_rotate && sample_has_both_signs(encoder->block, count, how->width);
    uint8_t *planes[PLANES_MAX] = {encoder->block};
    if (how->width > 1) {
        for (size_t p = 0; p < how->width; p++) {
            planes[p] = plane_buffer_at(&encoder->planes, how->width, p);
        }
        const planes_layout layout = {how->width, rotated};
        encoder->kernels->split(layout, encoder->block, planes, 0, count);
    }
    coded_plane coded[PLANES_MAX];
    if (code_planes(encoder, how, planes, count, coded) >= size) {
        return store_verbatim(encoder, size, out);
    }
    *out++ = (uint8_t)(how->width | (rotated ? BLOCK_ROTATED : 0));
    for (size_t p = 0; p < how->width; p++) {
        out = put_plane(out, &coded[p]);
    }
    return out;
}

chunk_summary chunk_encode(chunk_encoder *encoder, ckptd_codec codec, ckptd_dtype dtype,
                           const void *raw, size_t raw_size, void *stored)
{
    const recipe how = recipe_for(codec, dtype, raw_size);
    uint8_t *out = stored;
    bool has_nan = false;
    hash_start(&encoder->hash);
    for (size_t at = 0; at < raw_size; at += BLOCK_BYTES) {
        const size_t size = size_min(BLOCK_BYTES, raw_size - at);
        has_nan |= load_block(encoder, dtype, (const uint8_t *)raw + at, size);
        out = store_block(encoder, &how, size, out);
    }
    return (chunk_summary){(size_t)(out - (uint8_t *)stored), hash_digest(&encoder->hash), has_nan};
}

/* A chunk is encoded a block at a time. The block is split into byte planes, a method is chosen for
 * each plane from a sample of it, and the coded planes are packed behind the block's tag.
 *
 * Encoding cannot fail: a plane that does not shrink is stored raw, and a block that does not,
 * verbatim. Another process may be writing to the source, so each byte of it is read once, into a
 * private tile from which both the hash and the planes are made. */
#include <assert.h>
#include <lz4.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/block.h"
#include "common/codec/dtype.h"
#include "common/codec/entropy.h"
#include "common/codec/forecast.h"
#include "common/codec/simd/kernels.h"

/* A smaller block is stored verbatim, unexamined. */
#define SPLIT_MIN_BYTES 256

/* What a method must promise, to be worth its time. A share is of the plane's raw size. */
#define ENTROPY_SHARE_MAX 0.89F
#define ENTROPY_SAVING_MIN_BYTES 128
#define LZ4_SHARE_MAX 0.95F

/* How far ahead of the tile in hand the source is fetched. */
#define PREFETCH_BYTES (4 * KIB)

/* How much of a plane of integers LZ4 is tried on. */
#define TRIAL_BYTES (2 * KIB)

struct chunk_encoder {
    /* The private copy of a tile. What is hashed and what is stored both come from here. */
    _Alignas(64) uint8_t tile[TILE_BYTES];
    /* A block's top plane. The others are mostly stored raw, so they go straight to the output. */
    uint8_t top[BLOCK_BYTES];
    /* The block's compressed planes, back to back. Each is smaller than it was raw. */
    uint8_t coded[ENTROPY_ROOM_BYTES(BLOCK_BYTES)];
    hash_stream hash;
    bool has_nan;
    LZ4_stream_t lz4;
    const kernels *kernels;
};

/* How a chunk's blocks are treated. */
typedef struct encode_params {
    ckptd_codec codec;
    ckptd_dtype dtype;
    size_t width;
    bool is_float;
    bool may_rotate;
} encode_params;

typedef struct coded_plane {
    plane_method method;
    const uint8_t *bytes;
    size_t size;
} coded_plane;

chunk_encoder *chunk_encoder_create(void)
{
    chunk_encoder *encoder = aligned_alloc(_Alignof(chunk_encoder), sizeof(*encoder));
    if (encoder != NULL) {
        encoder->kernels = kernels_best();
    }
    return encoder;
}

void chunk_encoder_free(chunk_encoder *encoder)
{
    free(encoder);
}

static encode_params params_for(ckptd_codec codec, ckptd_dtype dtype, size_t raw_size)
{
    const size_t width = dtype_scalar_size(dtype);
    if (width == 0 || raw_size % width != 0) {
        return (encode_params){.codec = codec, .dtype = dtype, .width = 1};
    }
    switch (dtype) {
    case CKPTD_BFLOAT16:
    case CKPTD_FLOAT32:
    case CKPTD_FLOAT64:
    case CKPTD_COMPLEX64:
    case CKPTD_COMPLEX128:
        return (encode_params){
            .codec = codec, .dtype = dtype, .width = width, .is_float = true, .may_rotate = true};
    case CKPTD_FLOAT16: /* the top byte has the whole exponent already */
    case CKPTD_COMPLEX32:
        return (encode_params){.codec = codec, .dtype = dtype, .width = width, .is_float = true};
    default:
        return (encode_params){.codec = codec, .dtype = dtype, .width = width};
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

static plane_method choose_method(chunk_encoder *encoder, const encode_params *params,
                                  const uint8_t *plane, size_t count)
{
    const plane_forecast forecast = forecast_plane(plane, count);
    if (forecast.one_value && memcmp(plane, plane + 1, count - 1) == 0) {
        return PLANE_CONSTANT;
    }
    float lz4_share = forecast.runs_share;
    if (!params->is_float) {
        const float tried = try_lz4(encoder, plane, count);
        lz4_share = tried < lz4_share ? tried : lz4_share;
    }
    const float share = forecast.entropy_share;
    if (share <= ENTROPY_SHARE_MAX && share < lz4_share &&
        (1 - share) * (float)count >= ENTROPY_SAVING_MIN_BYTES) {
        return params->codec == CKPTD_CODEC_LZ4 ? PLANE_LZ4 : PLANE_ZSTD;
    }
    return lz4_share <= LZ4_SHARE_MAX ? PLANE_LZ4 : PLANE_RAW;
}

/* The result points into `plane` or, if it was compressed, at `out`. */
static coded_plane code_plane(chunk_encoder *encoder, const encode_params *params,
                              const uint8_t *plane, size_t count, uint8_t *out)
{
    const plane_method method = choose_method(encoder, params, plane, count);
    if (method == PLANE_CONSTANT) {
        return (coded_plane){method, plane, 1};
    }
    size_t size = 0;
    if (method == PLANE_LZ4) {
        size = compress_lz4(encoder, plane, count, out);
    } else if (method == PLANE_ZSTD) {
        size = entropy_encode(encoder->kernels, plane, count, out);
    }
    if (size == 0 || PLANE_LENGTH_BYTES + size >= count) {
        return (coded_plane){PLANE_RAW, plane, count};
    }
    return (coded_plane){method, out, size};
}

/* Returns the size of the planes once stored. */
static size_t code_planes(chunk_encoder *encoder, const encode_params *params,
                          uint8_t *const planes[], size_t count, coded_plane coded[])
{
    uint8_t *out = encoder->coded;
    size_t total = 0;
    for (size_t p = 0; p < params->width; p++) {
        coded[p] = code_plane(encoder, params, planes[p], count, out);
        total += 1 + coded[p].size;
        if (plane_has_length(coded[p].method)) {
            total += PLANE_LENGTH_BYTES;
            out += coded[p].size;
        }
    }
    return total;
}

/* A raw plane may lie where it belongs already, or further on. */
static uint8_t *put_plane(uint8_t *out, const coded_plane *plane)
{
    *out++ = (uint8_t)plane->method;
    for (size_t i = 0; plane_has_length(plane->method) && i < PLANE_LENGTH_BYTES; i++) {
        *out++ = (uint8_t)(plane->size >> (8 * i));
    }
    if (out != plane->bytes) {
        memmove(out, plane->bytes, plane->size);
    }
    return out + plane->size;
}

/* Splits a block tile by tile, hashing it and looking for NaN on the way, while later tiles arrive
 * from memory. Each byte of `raw` that is stored is read once, here. */
static void load_block(chunk_encoder *encoder, const encode_params *params, planes_layout layout,
                       const uint8_t *raw, size_t size, uint8_t *const planes[])
{
    const kernels *set = encoder->kernels;
    uint8_t *const tile = encoder->tile;
    for (size_t at = 0; at < size; at += TILE_BYTES) {
        const size_t tile_size = size_min(TILE_BYTES, size - at);
        /* One plane is a copy. Compilers turn memcpy here into a slower string instruction. */
        set->split((planes_layout){.width = 1}, raw + at, &tile, 0, tile_size);
        if (size - at > PREFETCH_BYTES) {
            prefetch_range(raw + at + PREFETCH_BYTES,
                           size_min(TILE_BYTES, size - at - PREFETCH_BYTES));
        }
        set->hash_update(&encoder->hash, tile, tile_size);
        encoder->has_nan = encoder->has_nan || set->has_nan(params->dtype, tile, tile_size);
        uint8_t *targets[PLANES_MAX];
        for (size_t p = 0; p < layout.width; p++) {
            targets[p] = planes[p] + at / layout.width;
        }
        set->split(layout, tile, targets, 0, tile_size / layout.width);
    }
}

/* A sign that hardly varies is free in the coded top plane, but takes a bit in a raw one. The first
 * tile mostly settles it, which spares loads from all over a block that is not in the cache yet. */
static bool should_rotate(const encode_params *params, const uint8_t *raw, size_t count)
{
    return params->may_rotate &&
           (forecast_has_both_signs(raw, size_min(count, TILE_BYTES / params->width),
                                    params->width) ||
            forecast_has_both_signs(raw, count, params->width));
}

/* Stores a block in at most size + 1 bytes, and returns their end. */
static uint8_t *store_block(chunk_encoder *encoder, const encode_params *params, const uint8_t *raw,
                            size_t size, uint8_t *out)
{
    uint8_t *const tag = out++;
    *tag = BLOCK_VERBATIM;
    if (params->codec == CKPTD_CODEC_NONE || size < SPLIT_MIN_BYTES) {
        load_block(encoder, params, (planes_layout){.width = 1}, raw, size, &out);
        return out + size;
    }
    assert(params->width >= 1 && params->width <= PLANES_MAX && size % params->width == 0);
    const size_t count = size / params->width;
    const planes_layout layout = {params->width, should_rotate(params, raw, count)};
    uint8_t *planes[PLANES_MAX];
    for (size_t p = 0; p + 1 < layout.width; p++) {
        planes[p] = out + p * (1 + count) + 1; /* where it belongs if it stays raw */
    }
    planes[layout.width - 1] = encoder->top;
    load_block(encoder, params, layout, raw, size, planes);
    coded_plane coded[PLANES_MAX];
    if (code_planes(encoder, params, planes, count, coded) >= size) {
        encoder->kernels->merge(layout, (const uint8_t *const *)planes, encoder->coded, 0, count);
        memcpy(out, encoder->coded, size);
        return out + size;
    }
    *tag = (uint8_t)(layout.width | (layout.rotated ? BLOCK_ROTATED : 0));
    for (size_t p = 0; p < layout.width; p++) {
        out = put_plane(out, &coded[p]);
    }
    return out;
}

chunk_summary chunk_encode(chunk_encoder *encoder, ckptd_codec codec, ckptd_dtype dtype,
                           const void *raw, size_t raw_size, void *stored)
{
    const encode_params params = params_for(codec, dtype, raw_size);
    uint8_t *out = stored;
    encoder->has_nan = false;
    hash_start(&encoder->hash);
    for (size_t at = 0; at < raw_size; at += BLOCK_BYTES) {
        const size_t size = size_min(BLOCK_BYTES, raw_size - at);
        out = store_block(encoder, &params, (const uint8_t *)raw + at, size, out);
    }
    const size_t stored_size = (size_t)(out - (uint8_t *)stored);
    assert(stored_size <= raw_size + CHUNK_OVERHEAD_BYTES);
    return (chunk_summary){stored_size, hash_digest(&encoder->hash), encoder->has_nan};
}

#include "tests/unit/common/codec/fixture.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/dtype.h"
#include "tests/unit/common/codec/in_pieces.h"
#include "tests/unit/common/codec/noise.h"

#define ROW_BYTES 3072

chunk_encoder *fixture_encoder;
chunk_decoder *fixture_decoder;

void fixture_start(void)
{
    fixture_encoder = chunk_encoder_create();
    fixture_decoder = chunk_decoder_create();
    cr_assert(fixture_encoder != NULL && fixture_decoder != NULL);
}

void fixture_stop(void)
{
    chunk_encoder_free(fixture_encoder);
    chunk_decoder_free(fixture_decoder);
}

uint8_t *fixture_allocate(size_t size)
{
    uint8_t *bytes = calloc(size_max(size, 1), 1);
    if (bytes == NULL) {
        abort();
    }
    return bytes;
}

/* Roughly normal: the sum of three uniform numbers. */
static double bell(uint64_t *seed)
{
    double sum = 0;
    for (int i = 0; i < 3; i++) {
        sum += (double)(noise_next(seed) >> 11) * 0x1p-53 - 0.5;
    }
    return sum * 0.04;
}

static void fill_floats(uint8_t *bytes, size_t size, ckptd_dtype dtype, bool squared)
{
    const size_t width = dtype == CKPTD_BFLOAT16 ? 2 : dtype_scalar_size(dtype) == 8 ? 8 : 4;
    uint64_t seed = size;
    for (size_t at = 0; at < size; at += width) {
        const double drawn = bell(&seed);
        const double wide = squared ? drawn * drawn : drawn;
        const float narrow = (float)wide;
        const uint8_t *number = width == 8 ? (const uint8_t *)&wide : (const uint8_t *)&narrow;
        memcpy(bytes + at, number + (width == 2 ? 2 : 0), size_min(width, size - at));
    }
}

uint8_t *fixture_make(pattern kind, ckptd_dtype dtype, size_t size)
{
    uint8_t *bytes = fixture_allocate(size);
    const size_t width = dtype_scalar_size(dtype);
    if (kind == PATTERN_NOISE) {
        noise_fill(bytes, size, size);
    } else if (kind == PATTERN_COUNTING) {
        for (uint64_t i = 0; i < size / width; i++) {
            memcpy(bytes + i * width, &i, width);
        }
    } else if (kind != PATTERN_ZEROS) {
        fill_floats(bytes, size, dtype, kind == PATTERN_SQUARES);
    }
    for (size_t at = 0; kind == PATTERN_ROWS && at < size; at += ROW_BYTES) {
        if (at / ROW_BYTES % 4 != 0) {
            memset(bytes + at, 0, size_min(ROW_BYTES, size - at));
        }
    }
    return bytes;
}

static uint8_t *duplicate(const uint8_t *bytes, size_t size, size_t offset)
{
    uint8_t *copy = fixture_allocate(offset + size);
    memcpy(copy + offset, bytes, size);
    return copy;
}

static bool decodes_to(const stored_chunk *chunk, const uint8_t *raw, size_t size, size_t offset)
{
    uint8_t *stored = duplicate(chunk->bytes, chunk->size, offset);
    uint8_t *decoded = fixture_allocate(offset + size);
    memset(decoded, 0xa5, offset + size);
    ckptd_error error;
    bool same = chunk_decode(fixture_decoder, stored + offset, chunk->size, decoded + offset, size,
                             chunk->hash, &error) == CKPTD_OK &&
                memcmp(decoded + offset, raw, size) == 0;
    memset(decoded, 0xa5, offset + size);
    const chunk_source source =
        in_pieces(chunk->bytes, chunk->size, 100000 << (size % 5), stored + offset);
    memset(stored, 0xa5, offset + chunk->size);
    same = same &&
           chunk_decode_from(fixture_decoder, &source, decoded + offset, size, chunk->hash,
                             &error) == CKPTD_OK &&
           memcmp(decoded + offset, raw, size) == 0;
    free(decoded);
    free(stored);
    return same;
}

stored_chunk fixture_round_trip(ckptd_codec codec, ckptd_dtype dtype, const uint8_t *raw,
                                size_t size, size_t offset)
{
    uint8_t *source = duplicate(raw, size, offset);
    uint8_t *room = fixture_allocate(offset + size + CHUNK_OVERHEAD_BYTES);
    const chunk_summary summary =
        chunk_encode(fixture_encoder, codec, dtype, source + offset, size, room + offset);
    const stored_chunk chunk = {duplicate(room + offset, summary.stored_size, 0),
                                summary.stored_size, summary.hash};
    free(room);
    free(source);
    const bool bounded = chunk.size <= size + CHUNK_OVERHEAD_BYTES;
    const bool hashed = hash_equal(chunk.hash, hash_bytes(raw, size));
    const bool decoded = decodes_to(&chunk, raw, size, offset);
    cr_assert(bounded && hashed && decoded,
              "%zu bytes of %s, codec %d, offset %zu: bounded %d, hashed %d, decoded %d", size,
              ckptd_dtype_name(dtype), codec, offset, bounded, hashed, decoded);
    return chunk;
}

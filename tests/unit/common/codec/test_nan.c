/* The encoder scans in tiles and blocks, and must not lose a NaN between them. */
#include <criterion/criterion.h>
#include <math.h>

#include "common/codec/block.h"

#define COUNT ((2 * BLOCK_BYTES + TILE_BYTES) / sizeof(float) + 3)

static float values[COUNT];

static bool is_flagged(chunk_encoder *encoder, ckptd_codec codec, ckptd_dtype dtype)
{
    static uint8_t stored[sizeof values + CHUNK_OVERHEAD_BYTES];
    return chunk_encode(encoder, codec, dtype, values, sizeof values, stored).has_nan;
}

Test(nan, the_encoder_flags_one_wherever_it_is)
{
    const size_t tile = TILE_BYTES / sizeof *values;
    const size_t block = BLOCK_BYTES / sizeof *values;
    const size_t places[] = {0, tile - 1, tile, block - 1, block, 2 * block, COUNT - 1};
    chunk_encoder *encoder = chunk_encoder_create();
    for (size_t i = 0; i < COUNT; i++) {
        values[i] = i % 3 == 0 ? -INFINITY : (float)i;
    }
    for (ckptd_codec codec = CKPTD_CODEC_AUTO; codec <= CKPTD_CODEC_NONE; codec++) {
        for (size_t i = 0; i < COUNT_OF(places); i++) {
            values[places[i]] = NAN;
            cr_expect(is_flagged(encoder, codec, CKPTD_FLOAT32), "at %zu", places[i]);
            cr_expect_not(is_flagged(encoder, codec, CKPTD_INT32));
            values[places[i]] = INFINITY;
            cr_expect_not(is_flagged(encoder, codec, CKPTD_FLOAT32), "at %zu", places[i]);
        }
    }
    chunk_encoder_free(encoder);
}

/* Which method the encoder picks for each plane, and what that saves. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "tests/unit/common/codec/fixture.h"
#include "tests/unit/common/codec/noise.h"

TestSuite(choice, .init = fixture_start, .fini = fixture_stop);

/* A one-block chunk as a letter per plane, lowest first (Raw, Constant, LZ4, Zstd), and a final
 * "<" if it is rotated. A verbatim block has no letters. */
static void describe(const uint8_t *stored, char *text)
{
    const uint8_t tag = *stored++;
    const size_t width = tag & 0x0f;
    for (size_t p = 0; p < width; p++) {
        const plane_method method = *stored++;
        *text++ = "RCLZ"[method];
        if (plane_has_length(method)) {
            stored += PLANE_LENGTH_BYTES + (stored[0] | stored[1] << 8 | stored[2] << 16);
        } else {
            stored += method == PLANE_RAW ? BLOCK_BYTES / width : 1;
        }
    }
    *text++ = tag & BLOCK_ROTATED ? '<' : '\0';
    *text = '\0';
}

/* Frees `raw`, which is one block. */
static void expect(ckptd_codec codec, ckptd_dtype dtype, uint8_t *raw, const char *methods,
                   double share_max)
{
    const stored_chunk chunk = fixture_round_trip(codec, dtype, raw, BLOCK_BYTES, 0);
    char found[PLANES_MAX + 2];
    describe(chunk.bytes, found);
    const double share = (double)chunk.size / BLOCK_BYTES;
    cr_expect(strcmp(found, methods) == 0 && share <= share_max,
              "%s: \"%s\" at %.4f of raw, but expected \"%s\" at %.4f or less",
              ckptd_dtype_name(dtype), found, share, methods, share_max);
    free(chunk.bytes);
    free(raw);
}

static void expect_auto(pattern kind, ckptd_dtype dtype, const char *methods, double share_max)
{
    expect(CKPTD_CODEC_AUTO, dtype, fixture_make(kind, dtype, BLOCK_BYTES), methods, share_max);
}

Test(choice, zeros_are_constant)
{
    expect_auto(PATTERN_ZEROS, CKPTD_BOOL, "C", 0.0001);
    expect_auto(PATTERN_ZEROS, CKPTD_FLOAT32, "CCCC", 0.0001);
}

Test(choice, dense_floats_code_only_the_exponent)
{
    expect_auto(PATTERN_BELL, CKPTD_FLOAT32, "RRRZ<", 0.84);
    expect_auto(PATTERN_BELL, CKPTD_COMPLEX64, "RRRZ<", 0.84);
    expect_auto(PATTERN_BELL, CKPTD_BFLOAT16, "RZ<", 0.68);
    expect_auto(PATTERN_BELL, CKPTD_FLOAT64, "RRRRRRRZ<", 0.90);
}

Test(choice, floats_of_one_sign_are_not_rotated)
{
    expect_auto(PATTERN_SQUARES, CKPTD_FLOAT32, "RRRZ", 0.84);
}

static uint8_t *weights_masked_by(uint32_t mask)
{
    uint8_t *raw = fixture_make(PATTERN_BELL, CKPTD_FLOAT32, BLOCK_BYTES);
    for (size_t i = 0; i < BLOCK_BYTES; i++) {
        raw[i] &= (uint8_t)(mask >> (i % 4 * 8));
    }
    return raw;
}

Test(choice, widened_floats_lose_their_empty_bits)
{
    const uint32_t from_bfloat16 = 0xffff0000;
    const uint32_t from_float16 = 0xffffe000;
    expect(CKPTD_CODEC_AUTO, CKPTD_FLOAT32, weights_masked_by(from_bfloat16), "CCRZ<", 0.34);
    expect(CKPTD_CODEC_AUTO, CKPTD_FLOAT32, weights_masked_by(from_float16), "CZRZ<", 0.44);
}

Test(choice, counters_use_lz4)
{
    expect_auto(PATTERN_COUNTING, CKPTD_INT64, "LLCCCCCC", 0.01);
}

Test(choice, rows_of_zeros_use_lz4)
{
    expect_auto(PATTERN_ROWS, CKPTD_FLOAT64, "LLLLLLLZ<", 0.26);
}

Test(choice, a_causal_mask_uses_lz4)
{
    uint8_t *raw = fixture_allocate(BLOCK_BYTES);
    for (size_t i = 0; i < BLOCK_BYTES; i++) {
        raw[i] = i % 512 <= i / 512;
    }
    expect(CKPTD_CODEC_AUTO, CKPTD_BOOL, raw, "L", 0.03);
}

Test(choice, a_random_mask_is_entropy_coded)
{
    uint8_t *raw = fixture_allocate(BLOCK_BYTES);
    uint64_t seed = 1;
    for (size_t i = 0; i < BLOCK_BYTES; i++) {
        raw[i] = noise_next(&seed) & 1;
    }
    expect(CKPTD_CODEC_AUTO, CKPTD_BOOL, raw, "Z", 0.20);
}

Test(choice, the_other_codecs_keep_to_their_methods)
{
    expect(CKPTD_CODEC_LZ4, CKPTD_FLOAT32, weights_masked_by(UINT32_MAX), "RRRL<", 0.93);
    expect(CKPTD_CODEC_NONE, CKPTD_FLOAT32, weights_masked_by(0), "", 1.0001);
}

/* The decoder on chunks written out from docs/internals/codec.md, and on damaged ones. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/error.h"
#include "tests/unit/common/codec/fixture.h"
#include "tests/unit/common/codec/in_pieces.h"
#include "tests/unit/common/codec/noise.h"

#define BYTES(literal) (const uint8_t *)(literal), sizeof(literal) - 1

/* A zstd frame of one run-length block: four times 0x7f. */
#define ZSTD_FRAME "\x28\xb5\x2f\xfd\x20\x04\x23\x00\x00\x7f"

TestSuite(decoder, .init = fixture_start, .fini = fixture_stop);

typedef enum outcome { RIGHT_BYTES, REFUSED, WRONG } outcome;

static ckptd_error error;

static outcome judge(ckptd_code code, const uint8_t *decoded, const uint8_t *raw, size_t size)
{
    const bool right = code == CKPTD_OK && memcmp(decoded, raw, size) == 0;
    return right ? RIGHT_BYTES : code == CKPTD_ERR_DAMAGED ? REFUSED : WRONG;
}

/* Reading it in pieces must come to the same as having it whole. */
static outcome decode(const uint8_t *stored, size_t stored_size, const uint8_t *raw, size_t size)
{
    uint8_t *exact = fixture_allocate(stored_size);
    uint8_t *decoded = fixture_allocate(size);
    const hash128 hash = hash_bytes(raw, size);
    const chunk_source source = in_pieces(stored, stored_size, 7, exact);
    const outcome first =
        judge(chunk_decode_from(fixture_decoder, &source, decoded, size, hash, &error), decoded,
              raw, size);
    memcpy(exact, stored, stored_size);
    memset(decoded, 0xa5, size);
    const outcome second =
        judge(chunk_decode(fixture_decoder, exact, stored_size, decoded, size, hash, &error),
              decoded, raw, size);
    free(decoded);
    free(exact);
    return first == second ? first : WRONG;
}

static ckptd_code read_only_the_start(void *stored, void *bytes, size_t size, size_t offset,
                                      ckptd_error *failure)
{
    return offset == 0 ? in_pieces_read(stored, bytes, size, offset, failure)
                       : error_set(failure, CKPTD_ERR_IO, "the disk is gone");
}

Test(decoder, does_not_take_a_failed_read_for_damage)
{
    uint8_t room[5];
    uint8_t decoded[4];
    chunk_source source = in_pieces(BYTES("\0abcd"), 2, room);
    source.read = read_only_the_start;
    cr_assert_eq(chunk_decode_from(fixture_decoder, &source, decoded, sizeof decoded,
                                   hash_bytes("abcd", 4), &error),
                 CKPTD_ERR_IO);
}

Test(decoder, reads_the_documented_example)
{
    static const float numbers[] = {1, -1, 1.5F, -1.5F};
    cr_assert_eq(decode(BYTES("\x14"
                              "\x01\x00"
                              "\x02\x05\x00\x00\x40\x00\x00\x00\x00"
                              "\x00\x00\x01\x80\x81"
                              "\x03\x0a\x00\x00" ZSTD_FRAME),
                        (const uint8_t *)numbers, sizeof(numbers)),
                 RIGHT_BYTES, "%s", error.message);
}

Test(decoder, reads_verbatim_and_unrotated_blocks)
{
    cr_expect_eq(decode(BYTES("\x00wxyz"), BYTES("wxyz")), RIGHT_BYTES);
    cr_expect_eq(decode(BYTES("\x02\x00wy\x00xz"), BYTES("wxyz")), RIGHT_BYTES);
}

Test(decoder, blocks_hold_256_kib)
{
    const size_t size = 262144 + 1;
    uint8_t *raw = fixture_allocate(size);
    raw[size - 1] = 'z';
    cr_expect_eq(decode(BYTES("\x01\x01\x00\x00z"), raw, size), RIGHT_BYTES);
    free(raw);
}

Test(decoder, names_each_broken_rule)
{
    static const struct {
        const uint8_t *stored;
        size_t size;
        const char *message;
    } cases[] = {
        {BYTES(""), "block 0: the stored bytes end early"},
        {BYTES("\x00\x7f\x7f\x7f"), "end early"},
        {BYTES("\x01\x02\xff\xff\xff"), "end early"},
        {BYTES("\x01\x01\x7f\x00"), "follow the last block"},
        {BYTES("\x01\x01\x7e"), "the checksum is"},
        {BYTES("\x03\x01\x7f"), "the tag 0x03 is unknown"},
        {BYTES("\x10\x01\x7f"), "the tag 0x10 is unknown"},
        {BYTES("\x11\x01\x7f"), "the tag 0x11 is unknown"},
        {BYTES("\x08\x01\x7f"), "4 bytes cannot be split into 8 planes"},
        {BYTES("\x01\x04\x7f"), "unknown method 4"},
        {BYTES("\x01\x02\x00\x00\x00"), "LZ4 data"},
        {BYTES("\x01\x02\x04\x00\x00\x30\x7f\x7f\x7f"), "LZ4 data"},
        {BYTES("\x01\x02\x06\x00\x00\x50\x7f\x7f\x7f\x7f\x7f"), "LZ4 data"},
        {BYTES("\x01\x03\x00\x00\x00"), "zstd data"},
        {BYTES("\x02\x03\x0a\x00\x00" ZSTD_FRAME "\x01\x7f"), "zstd data"},
        /* A skippable frame after the real one, and before it. */
        {BYTES("\x01\x03\x12\x00\x00" ZSTD_FRAME "\x50\x2a\x4d\x18\0\0\0\0"), "zstd data"},
        {BYTES("\x01\x03\x12\x00\x00\x50\x2a\x4d\x18\0\0\0\0" ZSTD_FRAME), "zstd data"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const outcome found = decode(cases[i].stored, cases[i].size, BYTES("\x7f\x7f\x7f\x7f"));
        cr_expect(found == REFUSED && strstr(error.message, cases[i].message) != NULL,
                  "case %zu: outcome %d, \"%s\"", i, found, error.message);
    }
}

Test(decoder, refuses_raw_sizes_that_no_chunk_has)
{
    static const size_t sizes[] = {0, CHUNK_BYTES + 1};
    uint8_t *raw = fixture_allocate(CHUNK_BYTES + 1);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        cr_expect_eq(decode(BYTES(""), raw, sizes[i]), REFUSED);
        cr_expect(strstr(error.message, "a chunk holds 1 to") != NULL, "%s", error.message);
    }
    free(raw);
}

/* Each of these returns how many damaged forms of the chunk were mishandled. */
typedef size_t damage_fn(stored_chunk *chunk, const uint8_t *raw, size_t size);

static size_t flip_each_byte(stored_chunk *chunk, const uint8_t *raw, size_t size)
{
    static const uint8_t masks[] = {1, 2, 4, 8, 16, 32, 64, 128, 255};
    size_t wrong = 0;
    for (size_t at = 0; at < chunk->size; at++) {
        for (size_t m = 0; m < COUNT_OF(masks); m++) {
            chunk->bytes[at] ^= masks[m];
            wrong += decode(chunk->bytes, chunk->size, raw, size) == WRONG;
            chunk->bytes[at] ^= masks[m];
        }
    }
    return wrong;
}

static size_t cut_at_each_length(stored_chunk *chunk, const uint8_t *raw, size_t size)
{
    size_t wrong = 0;
    for (size_t length = 0; length < chunk->size; length++) {
        wrong += decode(chunk->bytes, length, raw, size) != REFUSED;
    }
    return wrong;
}

static size_t overwrite_stretches(stored_chunk *chunk, const uint8_t *raw, size_t size)
{
    uint8_t *copy = fixture_allocate(chunk->size);
    uint64_t seed = chunk->size;
    size_t wrong = 0;
    for (int i = 0; i < 500; i++) {
        const size_t at = noise_next(&seed) % chunk->size;
        const size_t length = size_min(chunk->size - at, 1 + noise_next(&seed) % 24);
        memcpy(copy, chunk->bytes, chunk->size);
        noise_fill(copy + at, length, noise_next(&seed));
        wrong += decode(copy, chunk->size, raw, size) == WRONG;
    }
    free(copy);
    return wrong;
}

static void damage_small_chunks(damage_fn *damage)
{
    static const ckptd_dtype dtypes[] = {CKPTD_UINT8, CKPTD_BFLOAT16, CKPTD_FLOAT32, CKPTD_INT64};
    const size_t size = 2400;
    for (size_t i = 0; i < COUNT_OF(dtypes) * PATTERN_COUNT; i++) {
        const ckptd_dtype dtype = dtypes[i / PATTERN_COUNT];
        uint8_t *raw = fixture_make((pattern)(i % PATTERN_COUNT), dtype, size);
        const ckptd_codec codec =
            i % PATTERN_COUNT == PATTERN_ROWS ? CKPTD_CODEC_LZ4 : CKPTD_CODEC_AUTO;
        stored_chunk chunk = fixture_round_trip(codec, dtype, raw, size, 0);
        cr_expect_eq(damage(&chunk, raw, size), 0, "case %zu", i);
        cr_expect_eq(decode(chunk.bytes, chunk.size, raw, size), RIGHT_BYTES, "after case %zu", i);
        free(chunk.bytes);
        free(raw);
    }
}

Test(decoder, a_flipped_byte_never_gives_wrong_bytes)
{
    damage_small_chunks(flip_each_byte);
}

Test(decoder, every_cut_is_refused)
{
    damage_small_chunks(cut_at_each_length);
}

Test(decoder, an_overwritten_stretch_never_gives_wrong_bytes)
{
    damage_small_chunks(overwrite_stretches);
}

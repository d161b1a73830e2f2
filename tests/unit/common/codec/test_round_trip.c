#include <criterion/criterion.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>

#include "tests/unit/common/codec/fixture.h"

static const ckptd_codec codecs[] = {CKPTD_CODEC_AUTO, CKPTD_CODEC_LZ4, CKPTD_CODEC_NONE};

TestSuite(round_trip, .init = fixture_start, .fini = fixture_stop);

static void try_patterns_and_codecs(ckptd_dtype dtype, size_t elements)
{
    static size_t turn;
    const size_t size = elements * ckptd_dtype_size(dtype);
    for (pattern kind = 0; kind < PATTERN_COUNT; kind++) {
        uint8_t *raw = fixture_make(kind, dtype, size);
        for (size_t i = 0; i < COUNT_OF(codecs); i++) {
            free(fixture_round_trip(codecs[i], dtype, raw, size, turn++ % 67).bytes);
        }
        free(raw);
    }
}

Test(round_trip, every_dtype_at_awkward_sizes_and_alignments)
{
    static const size_t counts[] = {1, 2, 31, 32, 33, 63, 64, 65, 255, 257, 1023, 1025, 4099};
    for (ckptd_dtype dtype = 0; ckptd_dtype_size(dtype) != 0; dtype++) {
        for (size_t i = 0; i < COUNT_OF(counts); i++) {
            try_patterns_and_codecs(dtype, counts[i]);
        }
        try_patterns_and_codecs(dtype, BLOCK_BYTES / ckptd_dtype_size(dtype) + 1);
    }
}

Test(round_trip, every_width_around_the_ends_of_blocks)
{
    static const ckptd_dtype dtypes[] = {CKPTD_UINT8, CKPTD_BFLOAT16, CKPTD_FLOAT32, CKPTD_FLOAT64};
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        const size_t block = BLOCK_BYTES / ckptd_dtype_size(dtypes[i]);
        try_patterns_and_codecs(dtypes[i], block / 2 + 1);
        try_patterns_and_codecs(dtypes[i], block - 1);
        try_patterns_and_codecs(dtypes[i], block);
        try_patterns_and_codecs(dtypes[i], 2 * block + 300);
    }
}

Test(round_trip, a_full_chunk)
{
    try_patterns_and_codecs(CKPTD_FLOAT32, CHUNK_BYTES / 4);
}

Test(round_trip, noise_grows_by_one_byte_a_block)
{
    static const ckptd_dtype dtypes[] = {CKPTD_BYTES, CKPTD_FLOAT16, CKPTD_FLOAT32, CKPTD_INT64};
    static const size_t sizes[] = {8, 256, 4096, BLOCK_BYTES + 8, CHUNK_BYTES};
    for (size_t s = 0; s < COUNT_OF(sizes); s++) {
        uint8_t *raw = fixture_make(PATTERN_NOISE, CKPTD_BYTES, sizes[s]);
        for (size_t i = 0; i < COUNT_OF(dtypes) * COUNT_OF(codecs); i++) {
            const stored_chunk chunk = fixture_round_trip(
                codecs[i % COUNT_OF(codecs)], dtypes[i / COUNT_OF(codecs)], raw, sizes[s], 0);
            cr_expect_eq(chunk.size, sizes[s] + size_div_up(sizes[s], BLOCK_BYTES));
            free(chunk.bytes);
        }
        free(raw);
    }
}

Test(round_trip, one_odd_byte_among_zeros_survives)
{
    uint8_t *raw = fixture_allocate(BLOCK_BYTES);
    for (size_t from_end = 1; from_end <= BLOCK_BYTES; from_end += from_end / 2 + 1) {
        raw[BLOCK_BYTES - from_end] = 0x80;
        free(fixture_round_trip(CKPTD_CODEC_AUTO, CKPTD_FLOAT32, raw, BLOCK_BYTES, 0).bytes);
        raw[BLOCK_BYTES - from_end] = 0;
    }
    free(raw);
}

Test(round_trip, output_does_not_depend_on_earlier_chunks_or_alignment)
{
    const size_t size = BLOCK_BYTES + 4000;
    stored_chunk first[PATTERN_COUNT];
    for (pattern kind = 0; kind < PATTERN_COUNT; kind++) {
        uint8_t *raw = fixture_make(kind, CKPTD_FLOAT32, size);
        first[kind] = fixture_round_trip(CKPTD_CODEC_AUTO, CKPTD_FLOAT32, raw, size, 0);
        free(raw);
        fixture_stop();
        fixture_start();
    }
    try_patterns_and_codecs(CKPTD_INT16, 70000);
    for (pattern kind = 0; kind < PATTERN_COUNT; kind++) {
        uint8_t *raw = fixture_make(kind, CKPTD_FLOAT32, size);
        const stored_chunk again =
            fixture_round_trip(CKPTD_CODEC_AUTO, CKPTD_FLOAT32, raw, size, 3);
        cr_expect(again.size == first[kind].size &&
                      memcmp(again.bytes, first[kind].bytes, again.size) == 0,
                  "pattern %d", kind);
        free(again.bytes);
        free(first[kind].bytes);
        free(raw);
    }
}

#define CHANGING_BYTES MIB

static volatile uint8_t *changing;
static volatile sig_atomic_t changes;

static void change_source(int number)
{
    (void)number;
    for (size_t at = 0; at < CHANGING_BYTES; at += 2047) {
        changing[at]++;
    }
    changes++;
}

static void encode_until_changed(ckptd_codec codec, const uint8_t *raw)
{
    uint8_t *stored = fixture_allocate(CHANGING_BYTES + CHUNK_OVERHEAD_BYTES);
    uint8_t *decoded = fixture_allocate(CHANGING_BYTES);
    ckptd_code code = CKPTD_OK;
    ckptd_error error;
    for (int disturbed = 0; disturbed < 50 && code == CKPTD_OK;) {
        const sig_atomic_t before = changes;
        const chunk_summary summary =
            chunk_encode(fixture_encoder, codec, CKPTD_FLOAT32, raw, CHANGING_BYTES, stored);
        disturbed += changes != before;
        code = chunk_decode(fixture_decoder, stored, summary.stored_size, decoded, CHANGING_BYTES,
                            summary.hash, &error);
    }
    free(decoded);
    free(stored);
    cr_assert_eq(code, CKPTD_OK, "%s", error.message);
}

/* The writer is a timer's handler: unlike a thread, it runs mid-encode however busy the CPUs are.
 */
Test(round_trip, a_source_that_changes_still_matches_its_hash)
{
    static const pattern kinds[] = {PATTERN_BELL, PATTERN_NOISE, PATTERN_ZEROS};
    const struct sigaction action = {.sa_handler = change_source, .sa_flags = SA_RESTART};
    const struct itimerval often = {{0, 500}, {0, 500}};
    const struct itimerval never = {{0, 0}, {0, 0}};
    cr_assert_eq(sigaction(SIGALRM, &action, NULL), 0);
    for (size_t k = 0; k < COUNT_OF(kinds); k++) {
        uint8_t *raw = fixture_make(kinds[k], CKPTD_FLOAT32, CHANGING_BYTES);
        changing = raw;
        cr_assert_eq(setitimer(ITIMER_REAL, &often, NULL), 0);
        for (size_t i = 0; i < COUNT_OF(codecs); i++) {
            encode_until_changed(codecs[i], raw);
        }
        setitimer(ITIMER_REAL, &never, NULL);
        free(raw);
    }
}

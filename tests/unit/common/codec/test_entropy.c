/* Our zstd frames against libzstd, which is the judge of both our writer and our reader. Buffers
 * are allocated at their exact sizes, so that AddressSanitizer sees any overrun. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "common/codec/entropy.h"
#include "common/codec/forecast.h"
#include "common/codec/huffman/frame.h"
#include "common/codec/literals.h"
#include "tests/unit/common/codec/fixture.h"
#include "tests/unit/common/codec/noise.h"

static ZSTD_DCtx *zstd;
static huffman_table table;

static void start(void)
{
    zstd = ZSTD_createDCtx();
    cr_assert_not_null(zstd);
}

static void stop(void)
{
    ZSTD_freeDCtx(zstd);
}

TestSuite(entropy, .init = start, .fini = stop);

/* Criterion's own assertions are too slow for the inner loops. */
#define CHECK(condition, count)                                        \
    do {                                                               \
        if (!(condition)) {                                            \
            cr_assert_fail("%s, for %zu values", #condition, (count)); \
        }                                                              \
    } while (0)

typedef struct frame {
    uint8_t *bytes;
    size_t size;
} frame;

static frame encode(const kernels *set, const uint8_t *plane, size_t count)
{
    uint8_t *room = fixture_allocate(ENTROPY_ROOM_BYTES(count));
    const size_t size = entropy_encode(set, plane, count, room);
    const frame made = {memcpy(fixture_allocate(size), room, size), size};
    free(room);
    return made;
}

/* Whether our reader takes the frame. Every set must agree, and libzstd with what they take. */
static bool is_taken(frame made, size_t count)
{
    uint8_t *theirs = fixture_allocate(count);
    uint8_t *ours = fixture_allocate(count);
    const bool valid = ZSTD_decompressDCtx(zstd, theirs, count, made.bytes, made.size) == count;
    const bool taken = literals_decode(kernels_best(), &table, made.bytes, made.size, ours, count);
    CHECK(valid || !taken, count);
    for (const kernels *set = kernels_best(); set < kernels_all + kernels_count; set++) {
        memset(ours, ~theirs[0], count);
        CHECK(literals_decode(set, &table, made.bytes, made.size, ours, count) == taken, count);
        CHECK(!taken || memcmp(ours, theirs, count) == 0, count);
    }
    free(ours);
    free(theirs);
    return taken;
}

typedef struct outcome {
    size_t size;
    bool is_taken;
} outcome;

/* Frees `plane`. */
static outcome round_trip(uint8_t *plane, size_t count)
{
    const frame made = encode(kernels_best(), plane, count);
    for (const kernels *set = kernels_best() + 1; set < kernels_all + kernels_count; set++) {
        const frame other = encode(set, plane, count);
        CHECK(other.size == made.size && memcmp(other.bytes, made.bytes, made.size) == 0, count);
        free(other.bytes);
    }
    uint8_t *back = fixture_allocate(count);
    CHECK(ZSTD_decompressDCtx(zstd, back, count, made.bytes, made.size) == count, count);
    CHECK(memcmp(back, plane, count) == 0, count);
    const outcome result = {made.size, is_taken(made, count)};
    free(back);
    free(made.bytes);
    free(plane);
    return result;
}

/* Each value is half as common as the one before. */
static uint8_t *halving(size_t count, uint8_t first, uint64_t seed)
{
    uint8_t *plane = fixture_allocate(count);
    for (size_t i = 0; i < count; i++) {
        plane[i] = (uint8_t)(first + __builtin_ctzll(noise_next(&seed) | UINT64_C(1) << 40));
    }
    return plane;
}

static uint8_t *uniform(size_t count, size_t first, size_t values, uint64_t seed)
{
    uint8_t *plane = fixture_allocate(count);
    for (size_t i = 0; i < count; i++) {
        plane[i] = (uint8_t)(first + noise_next(&seed) % values);
    }
    return plane;
}

Test(entropy, every_short_length)
{
    for (size_t count = 1; count <= 2200; count++) {
        const bool taken = round_trip(halving(count, count % 2 ? 60 : 200, count), count).is_taken;
        CHECK(count < 200 || taken == (count % 2 == 1), count);
    }
}

Test(entropy, lengths_around_the_edges)
{
    static const size_t edges[] = {4096, 16384, 65536, PART_MAX_BYTES, BLOCK_BYTES - 4};
    for (size_t i = 0; i < COUNT_OF(edges); i++) {
        for (size_t count = edges[i] - 4; count <= edges[i] + 4; count++) {
            cr_assert_lt(round_trip(halving(count, 100, count), count).size,
                         count * 26 / 100 + 100);
        }
    }
    for (size_t more = PART_CODED_MIN_BYTES - 2; more <= PART_CODED_MIN_BYTES + 4; more++) {
        round_trip(uniform(PART_MAX_BYTES + more, 0, 2, more), PART_MAX_BYTES + more);
    }
}

Test(entropy, any_two_values_take_a_bit_each)
{
    const size_t count = 3000;
    for (size_t first = 0; first < HUFFMAN_VALUES; first++) {
        cr_assert_lt(round_trip(uniform(count, first, 2, first), count).size, count / 8 + 100);
    }
}

/* Among these are the codes whose listed weights are all the same. */
Test(entropy, any_number_of_equally_common_values)
{
    for (size_t values = 1; values <= HUFFMAN_VALUES; values++) {
        round_trip(uniform(5000, 0, values, values), 5000);
        uint8_t *plane = fixture_allocate(2048);
        for (size_t i = 0; i < 2048; i++) {
            plane[i] = (uint8_t)size_min(i % HUFFMAN_VALUES, values - 1);
        }
        const size_t size = round_trip(plane, 2048).size;
        CHECK(values > 193 || size < 1800, values);
    }
}

Test(entropy, codes_of_every_shape)
{
    uint64_t seed = 1;
    for (size_t trial = 0; trial < 1500; trial++) {
        const size_t count = 300 + noise_next(&seed) % 4000;
        const size_t range = trial % 2 ? 129 : HUFFMAN_VALUES;
        uint8_t *names = uniform(HUFFMAN_VALUES, 0, range, trial);
        uint8_t *plane = halving(count, 0, trial);
        const size_t spread = 1 + noise_next(&seed) % 40;
        for (size_t i = 0; i < count; i++) {
            plane[i] = names[(plane[i] * spread + noise_next(&seed) % spread) % HUFFMAN_VALUES];
        }
        round_trip(plane, count);
        free(names);
    }
}

Test(entropy, a_value_that_occurs_once_gets_a_code_wherever_it_is)
{
    const size_t count = 2600;
    for (size_t at = 0; at < count; at += at < 130 || at > count - 130 ? 1 : 7) {
        uint8_t *plane = fixture_allocate(count);
        memset(plane, (int)(at / 3), count);
        plane[at] ^= (uint8_t)(1 + at % 255);
        cr_assert_lt(round_trip(plane, count).size, count / 8 + 100);
    }
}

/* Puts a few small values at the places that the sample looks at, found by probing it. */
static void deceive(uint8_t *plane, size_t count)
{
    uint32_t counts[HUFFMAN_VALUES];
    uint8_t *probe = fixture_allocate(count);
    const size_t stretch = HUFFMAN_VALUES / 2;
    for (size_t at = 0; at < count; at += stretch) {
        for (size_t i = 0; i < stretch; i++) {
            probe[at + i] = (uint8_t)(1 + i);
        }
        forecast_values(probe, count, counts);
        for (size_t i = 0; i < stretch; i++) {
            plane[at + i] = counts[1 + i] != 0 ? (uint8_t)__builtin_ctzll(~i) : plane[at + i];
            probe[at + i] = 0;
        }
    }
    free(probe);
}

Test(entropy, a_deceived_sample_costs_only_size)
{
    static const size_t counts[] = {8192, PART_MAX_BYTES};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        const size_t count = counts[i];
        uint8_t *plane = uniform(count, 16, 240, i);
        deceive(plane, count);
        const size_t raw_size = FRAME_HEADER_BYTES + PART_HEADER_BYTES + count;
        cr_assert_eq(round_trip(plane, count).size, raw_size);

        plane = halving(count, 0, i);
        uint64_t seed = i;
        for (size_t at = count / 3; at < count / 2; at++) {
            plane[at] = (uint8_t)(16 + noise_next(&seed) % 100);
        }
        deceive(plane, count);
        const outcome result = round_trip(plane, count);
        cr_assert(result.is_taken && result.size < count / 2);
    }
}

Test(entropy, each_part_has_its_own_kind)
{
    for (size_t kinds = 0; kinds < 9; kinds++) {
        static const size_t values[] = {1, 5, HUFFMAN_VALUES};
        uint8_t *plane = uniform(BLOCK_BYTES, 0, values[kinds % 3], kinds);
        uint8_t *second = uniform(PART_MAX_BYTES, 9, values[kinds / 3], kinds);
        memcpy(plane + PART_MAX_BYTES, second, PART_MAX_BYTES);
        cr_assert_eq(round_trip(plane, BLOCK_BYTES).is_taken, kinds == 4);
        free(second);
    }
}

Test(entropy, our_reader_takes_no_damage_that_libzstd_refuses)
{
    const size_t count = 1500;
    uint8_t *plane = halving(count, 3, 1);
    const frame made = encode(kernels_best(), plane, count);
    size_t taken = 0;
    for (size_t bit = 0; bit < 8 * made.size; bit++) {
        made.bytes[bit / 8] ^= (uint8_t)(1 << bit % 8);
        taken += is_taken(made, count);
        made.bytes[bit / 8] ^= (uint8_t)(1 << bit % 8);
    }
    cr_assert(taken > 0 && taken < 8 * made.size);
    for (size_t size = 0; size < made.size; size++) {
        const frame cut = {memcpy(fixture_allocate(size), made.bytes, size), size};
        CHECK(!is_taken(cut, count), size);
        free(cut.bytes);
    }
    free(made.bytes);
    free(plane);
}

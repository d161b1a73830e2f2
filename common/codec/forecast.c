#include "common/codec/forecast.h"

#include <string.h>

#include "common/util/size.h"

/* A plane's sample is this many strips, spread over it. */
#define STRIPS 32
#define STRIP_BYTES 32

/* 256 random bytes have 162 different values, give or take 5. Seven bits' worth have 111. */
#define NOISE_STRIP_BYTES 8
#define NOISE_VALUES_MIN 148

/* A Huffman code needs more places, because neighbours tend to be alike. */
#define CODE_STRIPS 512
#define CODE_STRIP_BYTES 4

#define SIGN_SAMPLES 64
#define SIGN_RARE 4 /* samples; with fewer, the rarer sign costs the top plane little */

/* A zstd frame's headers, and what its Huffman table takes for each value. */
#define FRAME_BYTES 24.0F
#define TABLE_BYTES_PER_VALUE 0.5F

/* An offset in the index-th of `parts` equal parts of `size`, with `length` bytes after it. The
 * offsets are irregular, so that they do not all fall in one column of a matrix. */
static size_t sample_offset(size_t index, size_t parts, size_t size, size_t length)
{
    const size_t part = size / parts;
    const uint32_t fraction = (uint32_t)index * UINT32_C(0x9e3779b9);
    return index * part + (size_t)((uint64_t)fraction * (part - length + 1) >> 32);
}

/* Within 0.01 for x >= 1. Unlike libm's, it vectorises. */
static float rough_log2(float x)
{
    int32_t bits = 0;
    memcpy(&bits, &x, sizeof(bits));
    const float fraction = (float)(bits & 0x7fffff) * 0x1p-23F;
    return (float)((bits >> 23) - 127) + fraction + 0.346F * fraction * (1 - fraction);
}

/* The coded size of `count` bytes over `count`, from the histogram of `sampled` of them. */
static float entropy_share(const int32_t histogram[256], size_t sampled, size_t count)
{
    int32_t values = 0;
    int32_t sum = 0;
    for (size_t i = 0; i < 256; i++) {
        const int32_t seen = histogram[i];
        values += seen != 0;
        sum += (int32_t)(16 * (float)seen * rough_log2((float)seen));
    }
    const float n = (float)sampled;
    /* The last term is the Miller-Madow correction: a small sample looks more ordered than it is.
     */
    const float bits = rough_log2(n) - (float)sum / (16 * n) + 0.72F * (float)(values - 1) / n;
    const float overhead = FRAME_BYTES + TABLE_BYTES_PER_VALUE * (float)values;
    /* No Huffman code is shorter than one bit. */
    return (bits < 1 ? 1 : bits) / 8 + overhead / (float)count;
}

/* Whether the strip repeats with a period that divides eight. */
static bool is_run(const uint8_t *strip)
{
    return memcmp(strip, strip + 8, STRIP_BYTES - 8) == 0;
}

/* A quick way out for mantissas, from the start of each strip. */
static bool is_noise(const uint8_t *const strips[STRIPS])
{
    uint8_t seen[256] = {0};
    for (size_t s = 0; s < STRIPS; s++) {
        for (size_t i = 0; i < NOISE_STRIP_BYTES; i++) {
            seen[strips[s][i]] = 1;
        }
    }
    uint16_t values = 0;
    for (size_t i = 0; i < 256; i++) {
        values = (uint16_t)(values + seen[i]);
    }
    return values >= NOISE_VALUES_MIN;
}

plane_forecast forecast_plane(const uint8_t *plane, size_t count)
{
    const size_t used = size_min(STRIPS, count / STRIP_BYTES);
    const uint8_t *strips[STRIPS];
    size_t runs = 0;
    for (size_t s = 0; s < used; s++) {
        strips[s] = plane + sample_offset(s, used, count, STRIP_BYTES);
        runs += is_run(strips[s]);
    }
    if (used == 0 || (used == STRIPS && runs == 0 && is_noise(strips))) {
        return (plane_forecast){.entropy_share = 1, .runs_share = 1};
    }
    int32_t histogram[256] = {0};
    for (size_t s = 0; s < used; s++) {
        for (size_t i = 0; i < STRIP_BYTES; i++) {
            histogram[strips[s][i]]++;
        }
    }
    const size_t sampled = used * STRIP_BYTES;
    return (plane_forecast){
        .one_value = (size_t)histogram[plane[0]] == sampled,
        .entropy_share = entropy_share(histogram, sampled, count),
        .runs_share = 1 - (float)runs / (float)used,
    };
}

void forecast_values(const uint8_t *plane, size_t count, uint32_t counts[256])
{
    memset(counts, 0, 256 * sizeof *counts);
    if (count <= CODE_STRIPS * CODE_STRIP_BYTES) {
        for (size_t i = 0; i < count; i++) {
            counts[plane[i]]++;
        }
        return;
    }
    /* Separate histograms keep equal neighbours from waiting for each other. */
    uint16_t histograms[CODE_STRIP_BYTES][256] = {{0}};
    for (size_t s = 0; s < CODE_STRIPS; s++) {
        const uint8_t *strip = plane + sample_offset(s, CODE_STRIPS, count, CODE_STRIP_BYTES);
        for (size_t i = 0; i < CODE_STRIP_BYTES; i++) {
            histograms[i][strip[i]]++;
        }
    }
    for (size_t i = 0; i < CODE_STRIP_BYTES; i++) {
        for (size_t value = 0; value < 256; value++) {
            counts[value] += histograms[i][value];
        }
    }
}

bool forecast_has_both_signs(const uint8_t *numbers, size_t count, size_t width)
{
    const size_t samples = size_min(SIGN_SAMPLES, count);
    size_t negative = 0;
    for (size_t s = 0; s < samples; s++) {
        negative += numbers[(sample_offset(s, samples, count, 1) + 1) * width - 1] >> 7;
    }
    return negative >= SIGN_RARE && samples - negative >= SIGN_RARE;
}

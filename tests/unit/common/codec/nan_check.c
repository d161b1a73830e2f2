/* The NaN scan against each format's own definition, in terms of exponent and mantissa. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/util/size.h"
#include "tests/unit/common/codec/kernel_check.h"
#include "tests/unit/common/codec/noise.h"

#define MAX_NUMBERS 300

typedef enum nan_rule {
    NEVER,
    IEEE,          /* the largest exponent, with any mantissa but 0 */
    ALL_ONES,      /* in exponent and mantissa */
    NEGATIVE_ZERO, /* which these formats do not have */
} nan_rule;

typedef struct format {
    ckptd_dtype dtype;
    size_t width; /* of one number */
    nan_rule rule;
    unsigned exponent_bits;
    unsigned mantissa_bits;
} format;

static const format floats[] = {
    {CKPTD_FLOAT16, 2, IEEE, 5, 10},
    {CKPTD_BFLOAT16, 2, IEEE, 8, 7},
    {CKPTD_FLOAT32, 4, IEEE, 8, 23},
    {CKPTD_FLOAT64, 8, IEEE, 11, 52},
    {CKPTD_COMPLEX32, 2, IEEE, 5, 10},
    {CKPTD_COMPLEX64, 4, IEEE, 8, 23},
    {CKPTD_COMPLEX128, 8, IEEE, 11, 52},
    {CKPTD_FLOAT8_E4M3FN, 1, ALL_ONES, 4, 3},
    {CKPTD_FLOAT8_E4M3FNUZ, 1, NEGATIVE_ZERO, 4, 3},
    {CKPTD_FLOAT8_E5M2, 1, IEEE, 5, 2},
    {CKPTD_FLOAT8_E5M2FNUZ, 1, NEGATIVE_ZERO, 5, 2},
    {CKPTD_FLOAT8_E8M0FNU, 1, ALL_ONES, 8, 0},
    {CKPTD_FLOAT4_E2M1FN_X2, 1, NEVER, 2, 1},
};

static uint64_t ones(unsigned count)
{
    return (UINT64_C(1) << count) - 1;
}

static bool is_nan(const format *kind, uint64_t bits)
{
    const uint64_t mantissa = bits & ones(kind->mantissa_bits);
    const uint64_t above = bits >> kind->mantissa_bits;
    const bool top_exponent = (above & ones(kind->exponent_bits)) == ones(kind->exponent_bits);
    switch (kind->rule) {
    case IEEE:
        return top_exponent && mantissa != 0;
    case ALL_ONES:
        return top_exponent && mantissa == ones(kind->mantissa_bits);
    case NEGATIVE_ZERO:
        return mantissa == 0 && above == ones(kind->exponent_bits) + 1;
    default:
        return false;
    }
}

static bool expect(const kernels *set, const format *kind, const uint8_t *bytes, size_t count,
                   uint64_t bits, bool expected)
{
    if (set->has_nan(kind->dtype, bytes, count * kind->width) == expected) {
        return true;
    }
    fprintf(stderr, "%s: has_nan is not %d for 0x%" PRIx64 " among %zu numbers of dtype %d\n",
            set->name, expected, bits, count, (int)kind->dtype);
    return false;
}

/* Alone, where a loop's scalar tail meets it, and among zeros, where its vector body does. */
static bool check_value(const kernels *set, const format *kind, uint64_t bits)
{
    uint8_t bytes[256] = {0};
    memcpy(bytes, &bits, kind->width);
    return expect(set, kind, bytes, 1, bits, is_nan(kind, bits)) &&
           expect(set, kind, bytes, sizeof bytes / kind->width, bits, is_nan(kind, bits));
}

/* Every value of up to 16 bits. Of wider ones, every sign and exponent with the mantissas 0, each
 * single bit and all ones: so both infinities, the largest numbers, and quiet and signalling NaN.
 */
static bool check_values(const kernels *set, const format *kind)
{
    bool right = true;
    if (kind->width <= 2) {
        for (uint64_t bits = 0; right && bits >> (8 * kind->width) == 0; bits++) {
            right = check_value(set, kind, bits);
        }
        return right;
    }
    for (uint64_t above = 0; right && above <= ones(kind->exponent_bits + 1); above++) {
        const uint64_t bits = above << kind->mantissa_bits;
        right = check_value(set, kind, bits) &&
                check_value(set, kind, bits | ones(kind->mantissa_bits));
        for (unsigned bit = 0; right && bit < kind->mantissa_bits; bit++) {
            right = check_value(set, kind, bits | UINT64_C(1) << bit);
        }
    }
    return right;
}

static uint64_t draw(const format *kind, bool nan, uint64_t *state)
{
    for (;;) {
        const uint64_t bits = noise_next(state) >> (64 - 8 * kind->width);
        if (is_nan(kind, bits) == nan) {
            return bits;
        }
    }
}

/* One NaN at each position, at every length and alignment. Those just outside must not count. */
static bool check_positions(const kernels *set, const format *kind)
{
    uint8_t room[(MAX_NUMBERS + 3) * sizeof(uint64_t)];
    uint64_t state = 4;
    bool right = true;
    for (size_t count = 0; right && count <= MAX_NUMBERS; count++) {
        uint8_t *bytes = room + kind->width + count % 7;
        const uint64_t nan = draw(kind, true, &state);
        memcpy(bytes - kind->width, &nan, kind->width);
        memcpy(bytes + count * kind->width, &nan, kind->width);
        for (size_t i = 0; i < count; i++) {
            memcpy(bytes + i * kind->width, &(uint64_t){draw(kind, false, &state)}, kind->width);
        }
        right = expect(set, kind, bytes, count, nan, false);
        for (size_t i = 0; right && i < count; i++) {
            uint64_t kept = 0;
            memcpy(&kept, bytes + i * kind->width, kind->width);
            memcpy(bytes + i * kind->width, &nan, kind->width);
            right = expect(set, kind, bytes, count, nan, true);
            memcpy(bytes + i * kind->width, &kept, kind->width);
        }
    }
    return right;
}

bool kernel_check_nan(const kernels *set)
{
    bool right = !set->has_nan(CKPTD_FLOAT32, (float[]){INFINITY, -INFINITY}, 8) &&
                 set->has_nan(CKPTD_FLOAT32, (float[]){INFINITY, -NAN}, 8) &&
                 !set->has_nan(CKPTD_FLOAT64, (double[]){INFINITY, -INFINITY}, 16) &&
                 set->has_nan(CKPTD_FLOAT64, (double[]){INFINITY, -NAN}, 16);
    for (size_t i = 0; right && i < COUNT_OF(floats); i++) {
        right = check_values(set, &floats[i]) &&
                (floats[i].rule == NEVER || check_positions(set, &floats[i]));
    }
    /* Bytes that hold a NaN of every float dtype. */
    static const uint64_t mixed[] = {UINT64_MAX, 0x80};
    for (int dtype = CKPTD_BYTES; right && dtype <= CKPTD_INT64; dtype++) {
        const format integer = {.dtype = (ckptd_dtype)dtype, .width = sizeof *mixed};
        right = expect(set, &integer, (const uint8_t *)mixed, COUNT_OF(mixed), *mixed, false);
    }
    return right;
}

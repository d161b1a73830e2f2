#include "common/tensor/convert.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "common/util/size.h"

enum { BATCH = 512 };

static float float_from_bits(uint32_t bits)
{
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t bits_of_float(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float from_half(uint16_t bits)
{
    const uint32_t sign = (bits & 0x8000U) << 16;
    const uint32_t size = bits & 0x7fffU;
    if (size < 0x0400) {
        return float_from_bits(sign | bits_of_float((float)size * 0x1p-24F));
    }
    const uint32_t rebias = size >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((size << 13) + (rebias << 23)));
}

static uint16_t to_half(float value)
{
    const uint32_t sign = (bits_of_float(value) >> 16) & 0x8000U;
    const uint32_t size = bits_of_float(value) & 0x7fffffffU;
    if (size >= bits_of_float(0x1p16F)) {
        return (uint16_t)(sign | (isnan(value) ? 0x7e00U : 0x7c00U));
    }
    if (size < bits_of_float(0x1p-14F)) {
        /* Floats from 0.5 on are as far apart as subnormal halves, so the addition rounds. */
        return (uint16_t)(sign | (bits_of_float(fabsf(value) + 0.5F) - bits_of_float(0.5F)));
    }
    const uint32_t rounded = size + 0xfffU + ((size >> 13) & 1U);
    return (uint16_t)(sign | ((rounded - ((127U - 15U) << 23)) >> 13));
}

static uint16_t to_bfloat(float value)
{
    const uint32_t bits = bits_of_float(value);
    return (uint16_t)(isnan(value) ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

static double from_byte(uint8_t bits, int fraction_bits, int bias, bool is_nan)
{
    const int exponent = (bits & 0x7f) >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    const double size =
        exponent == 0 ? ldexp(fraction, 1 - bias - fraction_bits)
                      : ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
    if (is_nan) {
        return (double)NAN;
    }
    return (bits & 0x80) != 0 ? -size : size;
}

static double from_float8(ckptd_dtype dtype, uint8_t bits)
{
    switch (dtype) {
    case CKPTD_FLOAT8_E4M3FN:
        return from_byte(bits, 3, 7, (bits & 0x7f) == 0x7f);
    case CKPTD_FLOAT8_E4M3FNUZ:
        return from_byte(bits, 3, 8, bits == 0x80);
    case CKPTD_FLOAT8_E5M2:
        return (double)from_half((uint16_t)(bits << 8));
    case CKPTD_FLOAT8_E5M2FNUZ:
        return from_byte(bits, 2, 16, bits == 0x80);
    default:
        return bits == 0xff ? (double)NAN : ldexp(1, bits - 127);
    }
}

bool convert_is_float(ckptd_dtype dtype)
{
    return dtype >= CKPTD_FLOAT16 && dtype <= CKPTD_FLOAT64;
}

bool convert_is_real(ckptd_dtype dtype)
{
    return (dtype >= CKPTD_BOOL && dtype <= CKPTD_FLOAT64) ||
           (dtype >= CKPTD_FLOAT8_E4M3FN && dtype <= CKPTD_FLOAT8_E8M0FNU);
}

#define WIDEN(type, expression)                                           \
    for (size_t i = 0; i < count; i++) {                                  \
        type item;                                                        \
        memcpy(&item, (const char *)from + i * sizeof item, sizeof item); \
        to[i] = (double)(expression);                                     \
    }                                                                     \
    return

static void widen_integers(ckptd_dtype dtype, const void *from, size_t count, double *to)
{
    const size_t size = ckptd_dtype_size(dtype);
    const unsigned spare_bits = (unsigned)(64 - 8 * size);
    const bool is_signed =
        dtype == CKPTD_INT8 || dtype == CKPTD_INT16 || dtype == CKPTD_INT32 || dtype == CKPTD_INT64;
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = 0;
        memcpy(&bits, (const char *)from + i * size, size);
        to[i] = is_signed ? (double)((int64_t)(bits << spare_bits) >> spare_bits) : (double)bits;
    }
}

void convert_to_doubles(ckptd_dtype dtype, const void *from, size_t count, double *to)
{
    switch (dtype) {
    case CKPTD_BOOL:
        WIDEN(uint8_t, item != 0);
    case CKPTD_FLOAT16:
        WIDEN(uint16_t, from_half(item));
    case CKPTD_BFLOAT16:
        WIDEN(uint16_t, float_from_bits((uint32_t)item << 16));
    case CKPTD_FLOAT32:
        WIDEN(float, item);
    case CKPTD_FLOAT64:
        WIDEN(double, item);
    default:
        if (dtype >= CKPTD_FLOAT8_E4M3FN) {
            WIDEN(uint8_t, from_float8(dtype, item));
        }
        widen_integers(dtype, from, count, to);
    }
}

#define NARROW(type, expression)                                  \
    for (size_t i = 0; i < count; i++) {                          \
        const type item = (expression);                           \
        memcpy((char *)to + i * sizeof item, &item, sizeof item); \
    }                                                             \
    return

/* Rounds to the neighbour whose last bit is set, so that a second rounding to 16 bits gives what
 * one alone would. */
static float to_odd_float(double value)
{
    const float nearest = (float)value;
    if ((double)nearest == value || !isfinite(nearest)) {
        return nearest;
    }
    const uint32_t went_up = fabs((double)nearest) > fabs(value);
    return float_from_bits((bits_of_float(nearest) - went_up) | 1U);
}

static void narrow(const double *from, size_t count, ckptd_dtype dtype, void *to)
{
    switch (dtype) {
    case CKPTD_FLOAT16:
        NARROW(uint16_t, to_half(to_odd_float(from[i])));
    case CKPTD_BFLOAT16:
        NARROW(uint16_t, to_bfloat(to_odd_float(from[i])));
    case CKPTD_FLOAT32:
        NARROW(float, (float)from[i]);
    default:
        memcpy(to, from, count * sizeof *from);
    }
}

static double largest(ckptd_dtype dtype)
{
    switch (dtype) {
    case CKPTD_FLOAT16:
        return 0x1.ffcp15;
    case CKPTD_BFLOAT16:
        return 0x1.fep127;
    case CKPTD_FLOAT32:
        return (double)FLT_MAX;
    default:
        return DBL_MAX;
    }
}

/* For a finite value above the largest of `to_dtype`, which may still round down to that. */
static bool make_fit(double *value, ckptd_dtype from_dtype, ckptd_dtype to_dtype)
{
    if (fabs(*value) == largest(from_dtype)) {
        *value = copysign(largest(to_dtype), *value);
        return true;
    }
    char element[sizeof(double)];
    double result = 0;
    narrow(value, 1, to_dtype, element);
    convert_to_doubles(to_dtype, element, 1, &result);
    return isfinite(result);
}

bool convert_floats(ckptd_dtype from_dtype, const void *from, size_t count, ckptd_dtype to_dtype,
                    void *to)
{
    const double limit = largest(to_dtype);
    bool fits = true;
    for (size_t done = 0; done < count; done += BATCH) {
        double values[BATCH];
        const size_t some = size_min(BATCH, count - done);
        convert_to_doubles(from_dtype, (const char *)from + done * ckptd_dtype_size(from_dtype),
                           some, values);
        for (size_t i = 0; i < some; i++) {
            if (fabs(values[i]) > limit && isfinite(values[i])) {
                fits &= make_fit(&values[i], from_dtype, to_dtype);
            }
        }
        narrow(values, some, to_dtype, (char *)to + done * ckptd_dtype_size(to_dtype));
    }
    return fits;
}

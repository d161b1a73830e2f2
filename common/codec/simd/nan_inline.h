/* The NaN scan, written so that the compiler vectorises it. */
#ifndef CKPTD_CODEC_SIMD_NAN_INLINE_H
#define CKPTD_CODEC_SIMD_NAN_INLINE_H

#include <string.h>

#include "common/codec/simd/nan.h"

/* Defines whether any number, without its sign, is above `limit`. Adding the distance from the
 * limit to the largest magnitude carries into the sign bit exactly then. */
#define DEFINE_ANY_ABOVE(bits)                                                          \
    static inline bool any_above_##bits(const void *bytes, size_t size, uint64_t limit) \
    {                                                                                   \
        const uint##bits##_t distance = (uint##bits##_t)(INT##bits##_MAX - limit);      \
        uint##bits##_t carried = 0;                                                     \
        for (size_t i = 0; i < size / sizeof carried; i++) {                            \
            uint##bits##_t number;                                                      \
            memcpy(&number, (const char *)bytes + i * sizeof number, sizeof number);    \
            carried |= (uint##bits##_t)((number & INT##bits##_MAX) + distance);         \
        }                                                                               \
        return carried > INT##bits##_MAX;                                               \
    }

DEFINE_ANY_ABOVE(8)
DEFINE_ANY_ABOVE(16)
DEFINE_ANY_ABOVE(32)
DEFINE_ANY_ABOVE(64)

static inline bool has_nan_inline(ckptd_dtype dtype, const void *bytes, size_t size)
{
    switch (dtype) {
    case CKPTD_FLOAT16:
    case CKPTD_COMPLEX32:
        return any_above_16(bytes, size, 0x7c00);
    case CKPTD_BFLOAT16:
        return any_above_16(bytes, size, 0x7f80);
    case CKPTD_FLOAT32:
    case CKPTD_COMPLEX64:
        return any_above_32(bytes, size, 0x7f800000);
    case CKPTD_FLOAT64:
    case CKPTD_COMPLEX128:
        return any_above_64(bytes, size, 0x7ff0000000000000);
    case CKPTD_FLOAT8_E4M3FN:
        return any_above_8(bytes, size, 0x7e);
    case CKPTD_FLOAT8_E5M2:
        return any_above_8(bytes, size, 0x7c);
    case CKPTD_FLOAT8_E4M3FNUZ:
    case CKPTD_FLOAT8_E5M2FNUZ:
        return memchr(bytes, 0x80, size) != NULL;
    case CKPTD_FLOAT8_E8M0FNU:
        return memchr(bytes, 0xff, size) != NULL;
    default:
        return false;
    }
}

#endif

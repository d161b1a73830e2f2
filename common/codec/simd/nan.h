/* Finding NaN in floats of any dtype. Infinities are not NaN: masks are full of them. */
#ifndef CKPTD_CODEC_SIMD_NAN_H
#define CKPTD_CODEC_SIMD_NAN_H

#include <stdbool.h>

#include "ckptd.h"

/* Each instruction set compiles nan_inline.h. */
typedef bool has_nan_fn(ckptd_dtype dtype, const void *bytes, size_t size);

has_nan_fn has_nan_portable, has_nan_avx2, has_nan_avx512;

#endif

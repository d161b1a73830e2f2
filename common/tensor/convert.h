/* Elements from one type to another. They may lie at any alignment. */
#ifndef CKPTD_TENSOR_CONVERT_H
#define CKPTD_TENSOR_CONVERT_H

#include <stdbool.h>

#include "ckptd.h"

/* Whether an element is one real number: not opaque, complex or a packed pair. */
bool convert_is_real(ckptd_dtype dtype);

/* For a real dtype. Only 64-bit integers are rounded. */
void convert_to_doubles(ckptd_dtype dtype, const void *from, size_t count, double *to);

/* Whether it is float16, bfloat16, float32 or float64. */
bool convert_is_float(ckptd_dtype dtype);

/* Between two of those four, to the nearest and ties to even, as torch does. The largest finite
 * value of a type, which masks are filled with, stays finite when it is narrowed. Returns false if
 * any other finite value became infinite. */
bool convert_floats(ckptd_dtype from_dtype, const void *from, size_t count, ckptd_dtype to_dtype,
                    void *to);

#endif

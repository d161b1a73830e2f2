/* What the format knows of element types. ckptd.h has their names and sizes. */
#ifndef CKPTD_CODEC_DTYPE_H
#define CKPTD_CODEC_DTYPE_H

#include <stdbool.h>

#include "ckptd.h"

bool dtype_from_name(const char *name, ckptd_dtype *dtype);

/* The size of one number: half the element's for complex types, else the element's. */
size_t dtype_scalar_size(ckptd_dtype dtype);

#endif

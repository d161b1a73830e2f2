/* The names that safetensors gives element types. */
#ifndef CKPTD_INTEROP_SAFETENSORS_DTYPE_H
#define CKPTD_INTEROP_SAFETENSORS_DTYPE_H

#include <stdbool.h>

#include "ckptd.h"

/* Such as "BF16"; NULL for a dtype that safetensors lacks. */
const char *safetensors_dtype_name(ckptd_dtype dtype);
bool safetensors_dtype_from_name(const char *name, ckptd_dtype *dtype);

/* How many of safetensors' elements make one of ours, along the last axis: 2 for "F4", else 1. */
unsigned safetensors_dtype_packing(ckptd_dtype dtype);

#endif

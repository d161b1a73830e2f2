#include "common/codec/simd/nan_inline.h"

bool has_nan_portable(ckptd_dtype dtype, const void *bytes, size_t size)
{
    return has_nan_inline(dtype, bytes, size);
}

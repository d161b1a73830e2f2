#include "common/codec/dtype.h"

#include <string.h>

#include "common/util/size.h"

static const struct {
    const char *name;
    uint8_t size;
    uint8_t scalar_size;
} dtypes[] = {
    [CKPTD_BYTES] = {"bytes", 1, 1},
    [CKPTD_BOOL] = {"bool", 1, 1},
    [CKPTD_UINT8] = {"uint8", 1, 1},
    [CKPTD_INT8] = {"int8", 1, 1},
    [CKPTD_UINT16] = {"uint16", 2, 2},
    [CKPTD_INT16] = {"int16", 2, 2},
    [CKPTD_UINT32] = {"uint32", 4, 4},
    [CKPTD_INT32] = {"int32", 4, 4},
    [CKPTD_UINT64] = {"uint64", 8, 8},
    [CKPTD_INT64] = {"int64", 8, 8},
    [CKPTD_FLOAT16] = {"float16", 2, 2},
    [CKPTD_BFLOAT16] = {"bfloat16", 2, 2},
    [CKPTD_FLOAT32] = {"float32", 4, 4},
    [CKPTD_FLOAT64] = {"float64", 8, 8},
    [CKPTD_COMPLEX32] = {"complex32", 4, 2},
    [CKPTD_COMPLEX64] = {"complex64", 8, 4},
    [CKPTD_COMPLEX128] = {"complex128", 16, 8},
    [CKPTD_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1, 1},
    [CKPTD_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1, 1},
    [CKPTD_FLOAT8_E5M2] = {"float8_e5m2", 1, 1},
    [CKPTD_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1, 1},
    [CKPTD_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1, 1},
    [CKPTD_FLOAT4_E2M1FN_X2] = {"float4_e2m1fn_x2", 1, 1},
};

static bool is_known(ckptd_dtype dtype)
{
    return (size_t)dtype < COUNT_OF(dtypes);
}

const char *ckptd_dtype_name(ckptd_dtype dtype)
{
    return is_known(dtype) ? dtypes[dtype].name : NULL;
}

size_t ckptd_dtype_size(ckptd_dtype dtype)
{
    return is_known(dtype) ? dtypes[dtype].size : 0;
}

size_t dtype_scalar_size(ckptd_dtype dtype)
{
    return is_known(dtype) ? dtypes[dtype].scalar_size : 0;
}

bool dtype_from_name(const char *name, ckptd_dtype *dtype)
{
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        if (strcmp(name, dtypes[i].name) == 0) {
            *dtype = (ckptd_dtype)i;
            return true;
        }
    }
    return false;
}

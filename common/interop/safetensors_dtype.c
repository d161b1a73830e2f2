#include "common/interop/safetensors_dtype.h"

#include <string.h>

#include "common/util/size.h"

static const char *const names[] = {
    [CKPTD_BOOL] = "BOOL",
    [CKPTD_UINT8] = "U8",
    [CKPTD_INT8] = "I8",
    [CKPTD_UINT16] = "U16",
    [CKPTD_INT16] = "I16",
    [CKPTD_UINT32] = "U32",
    [CKPTD_INT32] = "I32",
    [CKPTD_UINT64] = "U64",
    [CKPTD_INT64] = "I64",
    [CKPTD_FLOAT16] = "F16",
    [CKPTD_BFLOAT16] = "BF16",
    [CKPTD_FLOAT32] = "F32",
    [CKPTD_FLOAT64] = "F64",
    [CKPTD_COMPLEX64] = "C64",
    [CKPTD_FLOAT8_E4M3FN] = "F8_E4M3",
    [CKPTD_FLOAT8_E4M3FNUZ] = "F8_E4M3FNUZ",
    [CKPTD_FLOAT8_E5M2] = "F8_E5M2",
    [CKPTD_FLOAT8_E5M2FNUZ] = "F8_E5M2FNUZ",
    [CKPTD_FLOAT8_E8M0FNU] = "F8_E8M0",
    [CKPTD_FLOAT4_E2M1FN_X2] = "F4",
};

const char *safetensors_dtype_name(ckptd_dtype dtype)
{
    return (size_t)dtype < COUNT_OF(names) ? names[dtype] : NULL;
}

bool safetensors_dtype_from_name(const char *name, ckptd_dtype *dtype)
{
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (names[i] != NULL && strcmp(name, names[i]) == 0) {
            *dtype = (ckptd_dtype)i;
            return true;
        }
    }
    return false;
}

unsigned safetensors_dtype_packing(ckptd_dtype dtype)
{
    return dtype == CKPTD_FLOAT4_E2M1FN_X2 ? 2 : 1;
}

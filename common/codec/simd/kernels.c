#include "common/codec/simd/kernels.h"

#include "common/util/size.h"

#ifdef CKPTD_X86_KERNELS
static bool has_avx2(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
}

/* VBMI also rules out the early CPUs that slow their clock for wide vectors. */
static bool has_avx512(void)
{
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vbmi");
}
#endif

static bool always(void)
{
    return true;
}

const kernels kernels_all[] = {
#ifdef CKPTD_X86_KERNELS
    {"avx512", has_avx512, hash_bytes_avx512, hash_update_avx512, planes_split_avx512,
     planes_merge_avx512, copy_streaming_avx2, has_nan_avx512, huffman_mark_avx2,
     huffman_write_avx512, huffman_read_avx2},
    {"avx2", has_avx2, hash_bytes_avx2, hash_update_avx2, planes_split_avx2, planes_merge_avx2,
     copy_streaming_avx2, has_nan_avx2, huffman_mark_avx2, huffman_write_avx2, huffman_read_avx2},
#endif
    {"portable", always, hash_bytes_portable, hash_update_portable, planes_split_portable,
     planes_merge_portable, copy_streaming_portable, has_nan_portable, huffman_mark_portable,
     huffman_write_portable, huffman_read_portable},
};

const size_t kernels_count = COUNT_OF(kernels_all);

const kernels *kernels_best(void)
{
    const kernels *set = kernels_all;
    while (!set->is_supported()) {
        set++;
    }
    return set;
}

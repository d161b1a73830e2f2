#include "common/codec/copy.h"

#include <string.h>

#include "common/codec/simd/kernels.h"
#include "common/util/size.h"

/* Copying and hashing alternate this often, so that memory is kept busy during the hash. */
#define STEP_BYTES 1024

void copy_streaming_portable(void *target, const void *source, size_t size)
{
    memcpy(target, source, size);
}

void copy_streaming(void *target, const void *source, size_t size)
{
    if (size >= COPY_STREAMING_MIN_BYTES) {
        kernels_best()->copy_streaming(target, source, size);
        copy_settle();
    } else if (size > 0) {
        memcpy(target, source, size);
    }
}

hash128 copy_and_hash(void *target, const void *source, size_t size)
{
    if (size < COPY_STREAMING_MIN_BYTES) {
        copy_streaming(target, source, size);
        return hash_bytes(source, size);
    }
    const kernels *set = kernels_best();
    hash_stream stream;
    hash_start(&stream);
    for (size_t at = 0, step = 0; at < size; at += step) {
        step = size_min(STEP_BYTES - ((uintptr_t)target + at) % CACHE_LINE_BYTES, size - at);
        set->copy_streaming((char *)target + at, (const char *)source + at, step);
        set->hash_update(&stream, (const char *)source + at, step);
    }
    copy_settle();
    return hash_digest(&stream);
}

void copy_settle(void)
{
#ifdef CKPTD_X86_KERNELS
    __builtin_ia32_sfence();
#endif
}

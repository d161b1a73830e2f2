#include <immintrin.h>
#include <string.h>

#include "proto/base/size.h"
#include "proto/codec/kernels.h"

#define LINE_BYTES 64

/* Streaming stores fill whole cache lines without reading them first. */
void copy_streaming_avx2(void *target, const void *source, size_t size)
{
    uint8_t *to = target;
    const uint8_t *from = source;
    size_t at = size_min(size, -(uintptr_t)to % LINE_BYTES);
    memcpy(to, from, at);
    for (; size - at >= LINE_BYTES; at += LINE_BYTES) {
        const __m256i low = _mm256_loadu_si256((const void *)(from + at));
        const __m256i high = _mm256_loadu_si256((const void *)(from + at + sizeof(low)));
        _mm256_stream_si256((void *)(to + at), low);
        _mm256_stream_si256((void *)(to + at + sizeof(low)), high);
    }
    memcpy(to + at, from + at, size - at);
    _mm_sfence();
}

#include <immintrin.h>
#include <string.h>

#include "proto/base/size.h"
#include "proto/codec/kernels.h"

/* The CPU's own prefetcher stops at the end of each page. */
#define AHEAD_BYTES 4096

/* Streaming stores fill whole cache lines without reading them first. */
void copy_streaming_avx2(void *target, const void *source, size_t size)
{
    uint8_t *to = target;
    const uint8_t *from = source;
    size_t at = size_min(size, -(uintptr_t)to % CACHE_LINE_BYTES);
    memcpy(to, from, at);
    for (; size - at >= CACHE_LINE_BYTES; at += CACHE_LINE_BYTES) {
        _mm_prefetch(from + size_min(at + AHEAD_BYTES, size - 1), _MM_HINT_T1);
        const __m256i low = _mm256_loadu_si256((const void *)(from + at));
        const __m256i high = _mm256_loadu_si256((const void *)(from + at + sizeof(low)));
        _mm256_stream_si256((void *)(to + at), low);
        _mm256_stream_si256((void *)(to + at + sizeof(low)), high);
    }
    memcpy(to + at, from + at, size - at);
    _mm_sfence();
}

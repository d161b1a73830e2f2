#include <immintrin.h>
#include <string.h>

#include "common/codec/simd/kernels.h"
#include "common/util/size.h"

/* The CPU's own prefetcher stops at the end of each page. */
#define PAGE_BYTES (4 * KIB)

/* Intel's memory serves a few pages in turn a fifth faster than it serves one. */
#define BAND_BYTES (4 * PAGE_BYTES)
#define TURN_BYTES ((size_t)2 * CACHE_LINE_BYTES)

/* Streaming stores fill whole cache lines without reading them first. */
ALWAYS_INLINE void copy_lines(uint8_t *to, const uint8_t *from, size_t size, size_t ahead_bytes)
{
    for (size_t at = 0; at < size; at += CACHE_LINE_BYTES) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): past the end, where a prefetch is harmless */
        _mm_prefetch((const char *)((uintptr_t)from + at + ahead_bytes), _MM_HINT_T1);
        const __m256i low = _mm256_loadu_si256((const void *)(from + at));
        const __m256i high = _mm256_loadu_si256((const void *)(from + at + sizeof(low)));
        _mm256_stream_si256((void *)(to + at), low);
        _mm256_stream_si256((void *)(to + at + sizeof(low)), high);
    }
}

static void copy_band(uint8_t *to, const uint8_t *from)
{
    for (size_t turn = 0; turn < PAGE_BYTES; turn += TURN_BYTES) {
        for (size_t at = turn; at < BAND_BYTES; at += PAGE_BYTES) {
            copy_lines(to + at, from + at, TURN_BYTES, BAND_BYTES);
        }
    }
}

void copy_streaming_avx2(void *target, const void *source, size_t size)
{
    uint8_t *to = target;
    const uint8_t *from = source;
    size_t at = size_min(size, -(uintptr_t)to % CACHE_LINE_BYTES);
    if (at > 0) {
        memcpy(to, from, at);
    }
    for (; size - at >= BAND_BYTES && __builtin_cpu_is("intel"); at += BAND_BYTES) {
        copy_band(to + at, from + at);
    }
    const size_t rest = (size - at) % CACHE_LINE_BYTES;
    copy_lines(to + at, from + at, size - at - rest, PAGE_BYTES);
    if (rest > 0) {
        memcpy(to + size - rest, from + size - rest, rest);
    }
}

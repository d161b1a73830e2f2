/* Plain loops, shaped so that compilers turn them into interleaving loads and stores. */
#include "common/codec/simd/planes.h"

#include <string.h>

/* Numbers per step. Staging them in a local array shows the compiler that nothing overlaps. */
#define BATCH 64

ALWAYS_INLINE void split_batch(size_t width, bool rotated, const uint8_t *numbers,
                               uint8_t *const planes[], size_t at, size_t count)
{
    uint8_t batch[PLANES_MAX][BATCH];
    for (size_t i = 0; i < count; i++) {
        for (size_t p = 0; p < width; p++) {
            batch[p][i] = numbers[(at + i) * width + p];
        }
    }
    for (size_t i = 0; rotated && i < count; i++) {
        const uint8_t high = batch[width - 1][i];
        const uint8_t low = batch[width - 2][i];
        batch[width - 1][i] = (uint8_t)(high << 1 | low >> 7);
        batch[width - 2][i] = (uint8_t)(low << 1 | high >> 7);
    }
    for (size_t p = 0; p < width; p++) {
        memcpy(planes[p] + at, batch[p], count);
    }
}

ALWAYS_INLINE void merge_batch(size_t width, bool rotated, const uint8_t *const planes[],
                               uint8_t *numbers, size_t at, size_t count)
{
    uint8_t batch[PLANES_MAX][BATCH];
    for (size_t p = 0; p < width; p++) {
        memcpy(batch[p], planes[p] + at, count);
    }
    for (size_t i = 0; rotated && i < count; i++) {
        const uint8_t high = batch[width - 1][i];
        const uint8_t low = batch[width - 2][i];
        batch[width - 1][i] = (uint8_t)(high >> 1 | low << 7);
        batch[width - 2][i] = (uint8_t)(low >> 1 | high << 7);
    }
    for (size_t i = 0; i < count; i++) {
        for (size_t p = 0; p < width; p++) {
            numbers[(at + i) * width + p] = batch[p][i];
        }
    }
}

ALWAYS_INLINE void split(size_t width, bool rotated, const uint8_t *numbers,
                         uint8_t *const planes[], size_t at, size_t end)
{
    for (; end - at >= BATCH; at += BATCH) {
        split_batch(width, rotated, numbers, planes, at, BATCH);
    }
    split_batch(width, rotated, numbers, planes, at, (end - at) % BATCH);
}

ALWAYS_INLINE void merge(size_t width, bool rotated, const uint8_t *const planes[],
                         uint8_t *numbers, size_t at, size_t end)
{
    for (; end - at >= BATCH; at += BATCH) {
        merge_batch(width, rotated, planes, numbers, at, BATCH);
    }
    merge_batch(width, rotated, planes, numbers, at, (end - at) % BATCH);
}

void planes_split_portable(planes_layout layout, const uint8_t *numbers, uint8_t *const planes[],
                           size_t first, size_t end)
{
    PLANES_SPECIALIZE(layout, split, numbers, planes, first, end);
}

void planes_merge_portable(planes_layout layout, const uint8_t *const planes[], uint8_t *numbers,
                           size_t first, size_t end)
{
    PLANES_SPECIALIZE(layout, merge, planes, numbers, first, end);
}

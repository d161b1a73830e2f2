/* Byte planes: plane p of an array of numbers holds byte p of each. */
#ifndef CKPTD_CODEC_SIMD_PLANES_H
#define CKPTD_CODEC_SIMD_PLANES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PLANES_MAX 8

typedef struct planes_layout {
    size_t width; /* bytes per number: 1, 2, 4 or 8 */
    /* Each number's top 16 bits are rotated left by one, which takes a float's sign out of the
     * top plane and brings the rest of an 8-bit exponent in. Never with a width of 1. */
    bool rotated;
} planes_layout;

/* Both move numbers [first, end): `numbers` and each of `planes` point at number 0. */
typedef void planes_split_fn(planes_layout layout, const uint8_t *numbers, uint8_t *const planes[],
                             size_t first, size_t end);
typedef void planes_merge_fn(planes_layout layout, const uint8_t *const planes[], uint8_t *numbers,
                             size_t first, size_t end);

planes_split_fn planes_split_portable, planes_split_avx2, planes_split_avx512;
planes_merge_fn planes_merge_portable, planes_merge_avx2, planes_merge_avx512;

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* Calls function(width, rotated, ...) with constants, so that each layout gets its own loop. */
#define PLANES_SPECIALIZE(layout, function, ...)                                                 \
    do {                                                                                         \
        if ((layout).width == 1) {                                                               \
            function(1, false, __VA_ARGS__);                                                     \
        } else if ((layout).width == 2) {                                                        \
            (layout).rotated ? function(2, true, __VA_ARGS__) : function(2, false, __VA_ARGS__); \
        } else if ((layout).width == 4) {                                                        \
            (layout).rotated ? function(4, true, __VA_ARGS__) : function(4, false, __VA_ARGS__); \
        } else {                                                                                 \
            (layout).rotated ? function(8, true, __VA_ARGS__) : function(8, false, __VA_ARGS__); \
        }                                                                                        \
    } while (0)

#endif

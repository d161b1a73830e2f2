/* The inner loops, once per instruction set. Every set gives the same results. */
#ifndef CKPTD_CODEC_SIMD_KERNELS_H
#define CKPTD_CODEC_SIMD_KERNELS_H

#include "common/codec/hash_types.h"
#include "common/codec/huffman/huffman.h"
#include "common/codec/simd/nan.h"
#include "common/codec/simd/planes.h"

#define CACHE_LINE_BYTES 64

static inline void prefetch_range(const uint8_t *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += CACHE_LINE_BYTES) {
        __builtin_prefetch(bytes + at);
    }
}

typedef hash128 hash_bytes_fn(const void *data, size_t size);
typedef void hash_update_fn(hash_stream *stream, const void *data, size_t size);
/* Its stores are not ordered until copy_settle. */
typedef void copy_fn(void *target, const void *source, size_t size);

hash_bytes_fn hash_bytes_portable, hash_bytes_avx2, hash_bytes_avx512;
hash_update_fn hash_update_portable, hash_update_avx2, hash_update_avx512;
copy_fn copy_streaming_portable, copy_streaming_avx2;

typedef struct kernels {
    const char *name;
    bool (*is_supported)(void); /* by this CPU */
    hash_bytes_fn *hash_bytes;
    hash_update_fn *hash_update;
    planes_split_fn *split;
    planes_merge_fn *merge;
    copy_fn *copy_streaming;
    has_nan_fn *has_nan;
    huffman_mark_fn *huffman_mark;
    huffman_write_fn *huffman_write;
    huffman_read_fn *huffman_read;
} kernels;

/* Every set in this build, fastest first. The last is the portable one. */
extern const kernels kernels_all[];
extern const size_t kernels_count;

/* The fastest set that this CPU supports. */
const kernels *kernels_best(void);

#endif

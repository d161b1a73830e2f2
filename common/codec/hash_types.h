/* What hash.h and the kernels behind it both need. */
#ifndef CKPTD_CODEC_HASH_TYPES_H
#define CKPTD_CODEC_HASH_TYPES_H

#include <stdint.h>

typedef struct hash128 {
    uint64_t high;
    uint64_t low;
} hash128;

/* A hash over bytes that come in pieces. It owns nothing, and may be copied. */
typedef struct hash_stream {
    _Alignas(64) unsigned char opaque[640];
} hash_stream;

#endif

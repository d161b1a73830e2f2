/* xxHash, compiled for the instruction set of the file that includes this. The state's layout is
 * the same under every set. */
#ifndef CKPTD_CODEC_SIMD_HASH_INLINE_H
#define CKPTD_CODEC_SIMD_HASH_INLINE_H

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/codec/simd/kernels.h"

_Static_assert(sizeof(XXH3_state_t) <= sizeof(hash_stream), "hash_stream is too small");
_Static_assert(_Alignof(XXH3_state_t) <= _Alignof(hash_stream), "hash_stream is misaligned");

static inline hash128 hash_from_xxh(XXH128_hash_t hash)
{
    return (hash128){.high = hash.high64, .low = hash.low64};
}

#endif

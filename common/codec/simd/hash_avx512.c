#include "common/codec/simd/hash_inline.h"

hash128 hash_bytes_avx512(const void *data, size_t size)
{
    return hash_from_xxh(XXH3_128bits(data, size));
}

void hash_update_avx512(hash_stream *stream, const void *data, size_t size)
{
    XXH3_128bits_update((XXH3_state_t *)stream, data, size);
}

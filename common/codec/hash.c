#include "common/codec/hash.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/codec/simd/hash_inline.h"

hash128 hash_bytes_portable(const void *data, size_t size)
{
    return hash_from_xxh(XXH3_128bits(data, size));
}

void hash_update_portable(hash_stream *stream, const void *data, size_t size)
{
    XXH3_128bits_update((XXH3_state_t *)stream, data, size);
}

hash128 hash_bytes(const void *data, size_t size)
{
    return kernels_best()->hash_bytes(data, size);
}

void hash_start(hash_stream *stream)
{
    XXH3_128bits_reset((XXH3_state_t *)stream);
}

void hash_update(hash_stream *stream, const void *data, size_t size)
{
    if (size > 0) {
        kernels_best()->hash_update(stream, data, size);
    }
}

hash128 hash_digest(const hash_stream *stream)
{
    return hash_from_xxh(XXH3_128bits_digest((const XXH3_state_t *)stream));
}

hash_text hash_to_text(hash128 hash)
{
    hash_text result;
    snprintf(result.text, sizeof(result.text), "%016" PRIx64 "%016" PRIx64, hash.high, hash.low);
    return result;
}

static int digit_value(char digit)
{
    if (digit >= '0' && digit <= '9') {
        return digit - '0';
    }
    return digit >= 'a' && digit <= 'f' ? digit - 'a' + 10 : -1;
}

bool hash_from_text(const char *text, hash128 *hash)
{
    hash128 parsed = {0, 0};
    for (size_t i = 0; i < HASH_HEX_LENGTH; i++) {
        const int value = digit_value(text[i]);
        if (value < 0) {
            return false;
        }
        parsed.high = parsed.high << 4 | parsed.low >> 60;
        parsed.low = parsed.low << 4 | (uint64_t)value;
    }
    if (text[HASH_HEX_LENGTH] != '\0') {
        return false;
    }
    *hash = parsed;
    return true;
}

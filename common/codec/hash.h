/* XXH3-128 with seed 0, on the widest vector instructions that this CPU has. */
#ifndef CKPTD_CODEC_HASH_H
#define CKPTD_CODEC_HASH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/codec/hash_types.h"

hash128 hash_bytes(const void *data, size_t size);

static inline bool hash_equal(hash128 a, hash128 b)
{
    return a.high == b.high && a.low == b.low;
}

void hash_start(hash_stream *stream);
void hash_update(hash_stream *stream, const void *data, size_t size);
/* The hash of the bytes so far. More may follow. */
hash128 hash_digest(const hash_stream *stream);

#define HASH_HEX_LENGTH 32

typedef struct hash_text {
    char text[HASH_HEX_LENGTH + 1];
} hash_text;

/* Lower-case digits, high half first, as `xxhsum -H2` prints them. */
hash_text hash_to_text(hash128 hash);
/* Accepts exactly what hash_to_text writes. */
bool hash_from_text(const char *text, hash128 *hash);

#endif

/* The chunk codec. A chunk is up to CHUNK_BYTES of one tensor, and decodes alone. */
#ifndef CKPTD_CODEC_CHUNK_H
#define CKPTD_CODEC_CHUNK_H

#include "ckptd.h"
#include "common/codec/hash.h"
#include "common/util/size.h"

#define CHUNK_BYTES (4 * MIB)

/* A stored chunk is never larger than its raw bytes plus this. */
#define CHUNK_OVERHEAD_BYTES 16

/* Encoders and decoders hold scratch memory, under 2 MiB each, and serve one thread at a time.
 * `create` returns NULL when memory runs out; `free` accepts NULL. */
typedef struct chunk_encoder chunk_encoder;
typedef struct chunk_decoder chunk_decoder;

typedef struct chunk_summary {
    size_t stored_size;
    hash128 hash; /* of the raw bytes */
    bool has_nan;
} chunk_summary;

chunk_encoder *chunk_encoder_create(void);
void chunk_encoder_free(chunk_encoder *encoder);

/* Encodes 1 to CHUNK_BYTES raw bytes, a whole number of elements at any alignment, into `stored`,
 * which has room for raw_size + CHUNK_OVERHEAD_BYTES. All of that room is scratch memory, which
 * nothing else may write to. It cannot fail. Another process may be writing to `raw`: the hash is
 * still that of what the stored bytes decode to. The same input always gives the same output. */
chunk_summary chunk_encode(chunk_encoder *encoder, ckptd_codec codec, ckptd_dtype dtype,
                           const void *raw, size_t raw_size, void *stored);

chunk_decoder *chunk_decoder_create(void);
void chunk_decoder_free(chunk_decoder *decoder);

/* Decodes untrusted bytes into exactly raw_size bytes at `raw`, at any alignment, and checks them
 * against `hash`. Anything wrong is CKPTD_ERR_DAMAGED, and leaves `raw` undefined. */
ckptd_code chunk_decode(chunk_decoder *decoder, const void *stored, size_t stored_size, void *raw,
                        size_t raw_size, hash128 hash, ckptd_error *error);

/* A stored chunk that is read a piece at a time, so that each is decoded while it is in the cache.
 */
typedef struct chunk_source {
    ckptd_code (*read)(void *context, void *bytes, size_t size, size_t offset, ckptd_error *error);
    void *context;
    size_t stored_size;
    size_t piece_bytes; /* the least that is read at once, but for the end */
    uint8_t *buffer;    /* of stored_size bytes */
} chunk_source;

/* As chunk_decode. A failure of `read` keeps its code. */
ckptd_code chunk_decode_from(chunk_decoder *decoder, const chunk_source *source, void *raw,
                             size_t raw_size, hash128 hash, ckptd_error *error);

#endif

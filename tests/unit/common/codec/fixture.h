/* Tensors to encode, and a checked trip through the codec. Buffers are allocated at their exact
 * sizes, so that AddressSanitizer sees any overrun. */
#ifndef CKPTD_TESTS_UNIT_COMMON_CODEC_FIXTURE_H
#define CKPTD_TESTS_UNIT_COMMON_CODEC_FIXTURE_H

#include "common/codec/block.h"

extern chunk_encoder *fixture_encoder;
extern chunk_decoder *fixture_decoder;

/* A suite's .init and .fini. */
void fixture_start(void);
void fixture_stop(void);

typedef enum pattern {
    PATTERN_ZEROS,
    PATTERN_NOISE,
    PATTERN_BELL,     /* like weights; its float32 bytes for the types that are no wide float */
    PATTERN_SQUARES,  /* like Adam's second moment */
    PATTERN_COUNTING, /* 0, 1, 2 ... as integers */
    PATTERN_ROWS,     /* rows of PATTERN_BELL, three in four of them zero */
    PATTERN_COUNT
} pattern;

/* The caller frees each result. */
uint8_t *fixture_allocate(size_t size);
uint8_t *fixture_make(pattern kind, ckptd_dtype dtype, size_t size);

typedef struct stored_chunk {
    uint8_t *bytes; /* the caller frees it */
    size_t size;
    hash128 hash;
} stored_chunk;

/* Encodes, and asserts the size bound, the hash, and that the result decodes to `raw`. Every
 * buffer involved starts `offset` bytes past an aligned address. */
stored_chunk fixture_round_trip(ckptd_codec codec, ckptd_dtype dtype, const uint8_t *raw,
                                size_t size, size_t offset);

#endif

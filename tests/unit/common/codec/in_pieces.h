/* chunk_decode_from, on a chunk that lies in memory. */
#ifndef CKPTD_TESTS_UNIT_COMMON_CODEC_IN_PIECES_H
#define CKPTD_TESTS_UNIT_COMMON_CODEC_IN_PIECES_H

#include <string.h>

#include "common/codec/chunk.h"

static inline ckptd_code in_pieces_read(void *stored, void *bytes, size_t size, size_t offset,
                                        ckptd_error *error)
{
    (void)error;
    memcpy(bytes, (const uint8_t *)stored + offset, size);
    return CKPTD_OK;
}

static inline chunk_source in_pieces(const uint8_t *stored, size_t size, size_t piece_bytes,
                                     uint8_t *room)
{
    return (chunk_source){in_pieces_read, (void *)stored, size, piece_bytes, room};
}

#endif

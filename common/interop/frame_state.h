/* The types of stock_frame.h, which the code for each format shares. */
#ifndef CKPTD_INTEROP_FRAME_STATE_H
#define CKPTD_INTEROP_FRAME_STATE_H

#include "common/util/buffer.h"

/* The metadata's key for a lone safetensors file's index. */
#define STOCK_FRAME_INDEX_KEY "ckptd"

typedef struct stock_frame {
    /* The caller sets these. The tensors have passed stock_file_check_tensors. */
    ckptd_format format;
    const ckptd_tensor *tensors;
    size_t count;
    const char *metadata; /* the members of a JSON object, without its braces */
    size_t metadata_bytes;
    uint64_t index_bytes; /* the room; 0 for none */

    /* From stock_frame_measure. */
    uint64_t index_offset;
    uint64_t size_bytes;

    /* Of the pass. */
    uint64_t offset;        /* how much of the file is made */
    uint64_t member_offset; /* the rest only of a zip */
    uint64_t member_count;
    uint64_t storage_count;
    buffer directory;
} stock_frame;

#define STOCK_FRAME_MARK_BYTES 128

typedef struct stock_mark {
    ckptd_format format; /* CKPTD_NO_FORMAT unless ckptd wrote the file */
    uint64_t index_offset;
    uint64_t index_bytes;
} stock_mark;

#endif

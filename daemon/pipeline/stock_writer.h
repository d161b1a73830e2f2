/* Writes the tensors of a slot as one stock file, and makes the index that describes it. */
#ifndef CKPTD_DAEMON_PIPELINE_STOCK_WRITER_H
#define CKPTD_DAEMON_PIPELINE_STOCK_WRITER_H

#include "daemon/pipeline/chunk_list.h"
#include "daemon/pipeline/encode_pool.h"
#include "daemon/pipeline/stream_window.h"

typedef struct stock_writer_input {
    encode_pool *shared;
    pool *io;
    const save_meta *meta;      /* unless it is of a capture, the index goes into the file */
    pack_line line;             /* for the index; the writer adds the record and the stamp */
    const ckptd_file *metadata; /* of safetensors, as in stock_frame; it may be empty */
    const table *layout;
    const char *slot;
    stream_window *window;
    _Atomic uint64_t *done_bytes; /* these two as in part_writer_input */
    _Atomic uint64_t *heartbeats;
} stock_writer_input;

/* Fills and syncs a new file that is open for direct I/O. The caller closes it. It
 * blocks until no task of it is left running. `index` holds its text then, and index_writer_free
 * must follow whatever the result. */
ckptd_code stock_writer_write(const stock_writer_input *input, const file *output,
                              index_writer *index, ckptd_error *error);

#endif

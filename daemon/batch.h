/* The unit of the daemon's work: consecutive chunks that are encoded into one buffer and written
 * with one call. */
#ifndef CKPTD_DAEMON_BATCH_H
#define CKPTD_DAEMON_BATCH_H

#include "proto/codec/chunk.h"
#include "proto/wire/table.h"

#ifndef BATCH_MAX_CHUNKS
#define BATCH_MAX_CHUNKS 1024
#endif

/* A position in a table: the next chunk to take. */
typedef struct batch_cursor {
    size_t tensor;
    uint64_t offset;
} batch_cursor;

typedef struct batch_chunk {
    size_t tensor;
    uint64_t slot_offset;
    size_t raw_bytes;
    bool is_sample; /* of a replica: it is hashed, and not stored */
    chunk_summary summary;
} batch_chunk;

typedef struct batch {
    char *buffer;        /* aligned for direct I/O; made on first use */
    uint64_t end_offset; /* in the slot, of its last chunk */
    size_t raw_bytes;
    size_t stored_bytes; /* zeros follow them up to the next multiple of file_alignment() */
    size_t chunk_count;
    batch_chunk chunks[BATCH_MAX_CHUNKS];
} batch;

/* Moves the cursor past tensors that have no bytes left, and tells whether any has. */
bool batch_cursor_settle(batch_cursor *cursor, const table *layout);

/* Takes up to CHUNK_BYTES at the cursor. */
ckptd_code batch_fill(batch *work, const table *layout, batch_cursor *cursor, ckptd_error *error);

/* With ring_bytes, `slot` is a ring of that size, mapped twice. */
void batch_encode(batch *work, const table *layout, const char *slot, uint64_t ring_bytes,
                  ckptd_codec codec, chunk_encoder *encoder);

void batch_free(batch *work);

#endif

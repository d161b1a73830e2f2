/* The unit of the daemon's work: chunks of one group that are encoded into one buffer and written
 * with one call. */
#ifndef CKPTD_DAEMON_PIPELINE_BATCH_H
#define CKPTD_DAEMON_PIPELINE_BATCH_H

#include "common/codec/chunk.h"
#include "daemon/pipeline/chunk_list.h"

#ifndef BATCH_MAX_CHUNKS
#define BATCH_MAX_CHUNKS 1024
#endif

/* The list may move while a batch is encoded, so that has its own copy of what it needs. */
typedef struct batch_chunk {
    size_t position; /* in the list */
    chunk_desc source;
    chunk_summary summary;
} batch_chunk;

typedef struct batch {
    char *buffer;        /* of ENCODE_POOL_BUFFER_BYTES */
    uint64_t end_offset; /* in the slot, of its last chunk */
    size_t raw_bytes;
    size_t stored_bytes; /* zeros follow them up to the next multiple of file_alignment() */
    size_t chunk_count;
    batch_chunk chunks[BATCH_MAX_CHUNKS];
} batch;

/* Takes up to CHUNK_BYTES of the chunks of `group`, from position *cursor on. */
ckptd_code batch_fill(batch *work, chunk_list *list, chunk_group group, size_t *cursor,
                      ckptd_error *error);

/* With ring_bytes, `slot` is a ring of that size, mapped twice, which the client fills in row-major
 * order. `scratch` has CHUNK_BYTES. */
void batch_encode(batch *work, const table *layout, const char *slot, uint64_t ring_bytes,
                  ckptd_codec codec, chunk_encoder *encoder, char *scratch);

/* Tells its chunks where they lie, given where the batch does. */
void batch_place(const batch *work, chunk_list *list, uint32_t pack, uint64_t offset);

#endif

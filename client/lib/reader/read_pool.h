/* Threads that work through numbered tasks on a checkpoint's packs. */
#ifndef CKPTD_LIB_READER_READ_POOL_H
#define CKPTD_LIB_READER_READ_POOL_H

#include "client/lib/reader/read_plan.h"
#include "client/lib/reader/reader.h"
#include "common/codec/chunk.h"

/* The most that is read at once: one chunk at its largest, or many small ones. */
#define HAND_READ_BYTES (CHUNK_BYTES + 64 * KIB)

/* A larger chunk is read in pieces of this size. Each is decoded while it is in the cache, and
 * while the kernel reads ahead. */
#define HAND_PIECE_BYTES (128 * KIB)

typedef struct crew crew;

/* One thread's tools. */
typedef struct hand {
    crew *team;
    const ckptd_reader *reader;
    unsigned number;
    chunk_decoder *decoder;
    char *stored;  /* HAND_READ_BYTES */
    char *scratch; /* CHUNK_BYTES */
    file pack;
    uint32_t pack_number;
} hand;

typedef ckptd_code (*crew_task)(void *context, hand *own, size_t task, ckptd_error *error);

/* How many threads read_pool_run uses at most. */
unsigned read_pool_size(const ckptd_reader *reader, size_t task_count);

/* Runs tasks 0 to task_count - 1, and stops at the first failure. */
ckptd_code read_pool_run(const ckptd_reader *reader, size_t task_count, uint64_t total_bytes,
                         crew_task run, void *context, ckptd_error *error);

/* Reads from a pack into own->stored. */
ckptd_code hand_read(hand *own, uint32_t pack, uint64_t offset, size_t size_bytes,
                     ckptd_error *error);

/* Counts a piece as progress. It fails once the crew has been stopped or interrupted. */
ckptd_code hand_count(hand *own, const piece *which, ckptd_error *error);

/* Decodes, checks and counts the whole of a piece's chunk, which was just read. */
ckptd_code hand_decode(hand *own, const piece *which, const char *stored, void *raw,
                       ckptd_error *error);

/* The same for a chunk that has not been read. It uses own->stored. */
ckptd_code hand_read_and_decode(hand *own, const piece *which, void *raw, ckptd_error *error);

#endif

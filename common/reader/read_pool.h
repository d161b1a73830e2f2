/* Threads that work through numbered tasks on a checkpoint's packs. */
#ifndef CKPTD_READER_READ_POOL_H
#define CKPTD_READER_READ_POOL_H

#include <stdatomic.h>

#include "common/codec/chunk.h"
#include "common/reader/read_plan.h"

/* The most that is read at once: one chunk at its largest, or many small ones. */
#define READ_POOL_BUFFER_BYTES (CHUNK_BYTES + 64 * KIB)

/* A larger chunk is read in steps of this size. Each is decoded while it is in the cache, and while
 * the kernel reads ahead. */
#define READ_POOL_STEP_BYTES (128 * KIB)

/* What the threads read, and how. */
typedef struct read_pool_input {
    store checkpoint;
    const checkpoint_index *index;
    unsigned threads;          /* at most; the caller's is one of them */
    const ckptd_hooks *hooks;  /* called on the caller's thread only */
    atomic_bool *failed_packs; /* by pack: set for each that proves damaged or unreadable */
} read_pool_input;

/* One thread's state. */
typedef struct read_worker {
    struct read_pool *pool;
    unsigned number; /* 0 for the caller's thread */
    chunk_decoder *decoder;
    char *stored;  /* READ_POOL_BUFFER_BYTES */
    char *scratch; /* CHUNK_BYTES */
    store_object pack;
    uint32_t pack_number;
} read_worker;

typedef ckptd_code (*read_task)(void *context, read_worker *worker, size_t task,
                                ckptd_error *error);

/* How many threads read_pool_run uses at most. */
unsigned read_pool_size(const read_pool_input *input, size_t task_count);

/* Runs tasks 0 to task_count - 1, and stops at the first failure. */
ckptd_code read_pool_run(const read_pool_input *input, size_t task_count, uint64_t total_bytes,
                         read_task run, void *context, ckptd_error *error);

/* Lays a failure to the pack that it last read, if that may be the cause. The pool does this for a
 * task that fails. Returns the error's code. */
ckptd_code read_worker_note_failure(const read_worker *worker, const ckptd_error *error);

/* Reads from a pack into worker->stored. */
ckptd_code read_worker_read(read_worker *worker, uint32_t pack, uint64_t offset, size_t size_bytes,
                            ckptd_error *error);

/* Counts a chunk as progress. It fails once the pool has been stopped or interrupted. */
ckptd_code read_worker_count(read_worker *worker, const chunk_read *which, ckptd_error *error);

/* Decodes, checks and counts the whole of a chunk that was just read. */
ckptd_code read_worker_decode(read_worker *worker, const chunk_read *which, const char *stored,
                              void *raw, ckptd_error *error);

/* The same for a chunk that has not been read. It uses worker->stored. */
ckptd_code read_worker_read_and_decode(read_worker *worker, const chunk_read *which, void *raw,
                                       ckptd_error *error);

#endif

/* What all runs share: low-priority threads that encode and never touch a disk, a fixed allowance
 * of buffers, and the cap on the rate of writing. */
#ifndef CKPTD_DAEMON_PIPELINE_ENCODE_POOL_H
#define CKPTD_DAEMON_PIPELINE_ENCODE_POOL_H

#include <stdatomic.h>

#include "common/codec/chunk.h"
#include "common/util/pool.h"
#include "common/util/thread.h"
#include "daemon/pipeline/rate_limit.h"

/* Every save has this many buffers whatever the others hold, so a hung run starves no other. */
#define ENCODE_POOL_OWN_BUFFERS 2

/* A chunk, and what storing it as many small ones and padding them may add. */
#define ENCODE_POOL_BUFFER_BYTES (CHUNK_BYTES + 16 * KIB + FILE_MAX_ALIGNMENT)

typedef struct encode_pool_options {
    unsigned workers;           /* 0 for as many as suit the machine */
    uint64_t write_bytes_per_s; /* 0 for no cap */
    bool links;                 /* whether unchanged packs are linked */
    uint64_t link_check_ms;     /* how long a pack that was read back is trusted */
} encode_pool_options;

typedef struct encode_pool {
    pool *workers;
    unsigned worker_count;
    chunk_encoder *encoders[THREAD_MAX_ENCODERS]; /* by worker */
    char *scratches[THREAD_MAX_ENCODERS]; /* of CHUNK_BYTES; untouched while all is row-major */
    unsigned io_threads;   /* of each run: writes in flight, and one pack's sync beside them */
    unsigned save_buffers; /* enough for one save to keep all those threads busy */
    atomic_uint spare_buffers;
    rate_limit writing;
    bool links;
    uint64_t link_check_ms;

    pthread_mutex_t mutex;
    void *idle_buffers; /* each starts with the address of the next */
    unsigned idle_count;
} encode_pool;

/* Whatever the result, encode_pool_stop must follow. */
ckptd_code encode_pool_start(encode_pool *shared, const encode_pool_options *options,
                             ckptd_error *error);
void encode_pool_stop(encode_pool *shared);

/* How many buffers one save may use, up to `wanted`. Give the same number back. */
unsigned encode_pool_take_buffers(encode_pool *shared, unsigned wanted);
void encode_pool_return_buffers(encode_pool *shared, unsigned taken);

/* One of those, aligned for direct I/O. Some are kept between saves, since fresh pages are slow. */
ckptd_code encode_pool_borrow_buffer(encode_pool *shared, char **borrowed, ckptd_error *error);
void encode_pool_give_back_buffer(encode_pool *shared, char *borrowed);
void encode_pool_free_idle_buffers(encode_pool *shared);

#endif

/* What all runs share: low-priority threads that encode and never touch a disk, a fixed allowance
 * of buffers, and the cap on the rate of writing. */
#ifndef CKPTD_DAEMON_PIPELINE_ENCODE_POOL_H
#define CKPTD_DAEMON_PIPELINE_ENCODE_POOL_H

#include <stdatomic.h>

#include "common/codec/chunk.h"
#include "common/util/pool.h"
#include "common/util/thread.h"
#include "daemon/config.h"
#include "daemon/pipeline/rate_limit.h"

/* Every save has this many buffers whatever the others hold, so a hung run starves no other. */
#define ENCODE_POOL_OWN_BUFFERS 2

/* A chunk, and what storing it as many small ones and padding them may add. */
#define ENCODE_POOL_BUFFER_BYTES (CHUNK_BYTES + 16 * KIB + FILE_MAX_ALIGNMENT)

typedef struct compute {
    pool *workers;
    unsigned worker_count;
    chunk_encoder *encoders[THREAD_MAX_ENCODERS]; /* by worker */
    char *scratches[THREAD_MAX_ENCODERS]; /* of CHUNK_BYTES; untouched while all is row-major */
    unsigned io_threads;   /* of each run: writes in flight, and one pack's sync beside them */
    unsigned save_buffers; /* enough for one save to keep all those threads busy */
    atomic_uint spare_buffers;
    pace writing;
    bool links;
    uint64_t link_check_ms;

    pthread_mutex_t mutex;
    void *idle_buffers; /* each starts with the address of the next */
    unsigned idle_count;
} compute;

/* Whatever the result, encode_pool_stop must follow. */
ckptd_code encode_pool_start(compute *shared, const settings *config, ckptd_error *error);
void encode_pool_stop(compute *shared);

/* How many buffers one save may use, up to `wanted`. Give the same number back. */
unsigned encode_pool_take_buffers(compute *shared, unsigned wanted);
void encode_pool_return_buffers(compute *shared, unsigned taken);

/* One of those, aligned for direct I/O. Some are kept between saves, since fresh pages are slow. */
ckptd_code encode_pool_borrow_buffer(compute *shared, char **borrowed, ckptd_error *error);
void encode_pool_give_back_buffer(compute *shared, char *borrowed);
void encode_pool_free_idle_buffers(compute *shared);

#endif

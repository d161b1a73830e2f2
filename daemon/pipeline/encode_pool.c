#include "daemon/pipeline/encode_pool.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "common/util/pages.h"

enum { MAX_IO_THREADS = 16, MIN_SHARED_BUFFERS = 20 };

ckptd_code encode_pool_start(compute *shared, const settings *config, ckptd_error *error)
{
    const unsigned workers =
        config->workers > 0 ? config->workers : thread_encoder_count(thread_cpu_count());
    const unsigned io_threads =
        (unsigned)size_min(size_max(workers, THREAD_MIN_WRITERS), MAX_IO_THREADS);
    const unsigned save_buffers = 2 * workers + io_threads;
    *shared = (compute){.worker_count = workers,
                        .io_threads = io_threads,
                        .save_buffers = save_buffers,
                        .spare_buffers =
                            (unsigned)size_max(save_buffers + io_threads, MIN_SHARED_BUFFERS),
                        .writing.bytes_per_s = config->write_bytes_per_s,
                        .links = config->links,
                        .link_check_ms = config->link_check_ms};
    pthread_mutex_init(&shared->mutex, NULL);
    for (unsigned i = 0; i < shared->worker_count; i++) {
        shared->encoders[i] = chunk_encoder_create();
        shared->scratches[i] = pages_allocate(CHUNK_BYTES);
        if (shared->encoders[i] == NULL || shared->scratches[i] == NULL) {
            return error_no_memory(error);
        }
    }
    return pool_create("ckptd-encode", shared->worker_count, true, &shared->workers, error);
}

void encode_pool_stop(compute *shared)
{
    pool_free(shared->workers);
    for (unsigned i = 0; i < shared->worker_count; i++) {
        chunk_encoder_free(shared->encoders[i]);
        if (shared->scratches[i] != NULL) {
            munmap(shared->scratches[i], CHUNK_BYTES);
        }
    }
    encode_pool_free_idle_buffers(shared);
    pthread_mutex_destroy(&shared->mutex);
}

unsigned encode_pool_take_buffers(compute *shared, unsigned wanted)
{
    if (wanted <= ENCODE_POOL_OWN_BUFFERS) {
        return ENCODE_POOL_OWN_BUFFERS;
    }
    unsigned spare = atomic_load(&shared->spare_buffers);
    unsigned extra = 0;
    do {
        extra = (unsigned)size_min(spare, wanted - ENCODE_POOL_OWN_BUFFERS);
    } while (!atomic_compare_exchange_weak(&shared->spare_buffers, &spare, spare - extra));
    return ENCODE_POOL_OWN_BUFFERS + extra;
}

void encode_pool_return_buffers(compute *shared, unsigned taken)
{
    atomic_fetch_add(&shared->spare_buffers, taken - ENCODE_POOL_OWN_BUFFERS);
}

static char *pop_idle_buffer(compute *shared)
{
    pthread_mutex_lock(&shared->mutex);
    char *first = shared->idle_buffers;
    if (first != NULL) {
        memcpy(&shared->idle_buffers, first, sizeof shared->idle_buffers);
        shared->idle_count--;
    }
    pthread_mutex_unlock(&shared->mutex);
    return first;
}

ckptd_code encode_pool_borrow_buffer(compute *shared, char **borrowed, ckptd_error *error)
{
    *borrowed = pop_idle_buffer(shared);
    return *borrowed != NULL || (*borrowed = pages_allocate(ENCODE_POOL_BUFFER_BYTES)) != NULL
               ? CKPTD_OK
               : error_errno(error, errno, "allocating an output buffer");
}

void encode_pool_give_back_buffer(compute *shared, char *borrowed)
{
    pthread_mutex_lock(&shared->mutex);
    const bool is_kept = shared->idle_count < shared->save_buffers;
    if (is_kept) {
        memcpy(borrowed, &shared->idle_buffers, sizeof shared->idle_buffers);
        shared->idle_buffers = borrowed;
        shared->idle_count++;
    }
    pthread_mutex_unlock(&shared->mutex);
    if (!is_kept) {
        munmap(borrowed, ENCODE_POOL_BUFFER_BYTES);
    }
}

void encode_pool_free_idle_buffers(compute *shared)
{
    for (char *each; (each = pop_idle_buffer(shared)) != NULL;) {
        munmap(each, ENCODE_POOL_BUFFER_BYTES);
    }
}

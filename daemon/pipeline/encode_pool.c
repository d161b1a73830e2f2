#include "daemon/pipeline/encode_pool.h"

#include <assert.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "common/util/pages.h"

enum { MAX_IO_THREADS = 16, MIN_SHARED_BUFFERS = 20 };

ckptd_code encode_pool_start(encode_pool *shared, const encode_pool_options *options,
                             ckptd_error *error)
{
    const unsigned workers =
        options->workers > 0 ? options->workers : thread_encoder_count(thread_cpu_count());
    assert(workers <= THREAD_MAX_ENCODERS);
    const unsigned io_threads =
        (unsigned)size_min(size_max(workers, THREAD_MIN_WRITERS), MAX_IO_THREADS);
    const unsigned save_buffers = 2 * workers + io_threads;
    *shared = (encode_pool){.worker_count = workers,
                            .io_threads = io_threads,
                            .save_buffers = save_buffers,
                            .spare_buffers =
                                (unsigned)size_max(save_buffers + io_threads, MIN_SHARED_BUFFERS),
                            .writing.bytes_per_s = options->write_bytes_per_s,
                            .links = options->links,
                            .link_check_ms = options->link_check_ms};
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

void encode_pool_stop(encode_pool *shared)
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

unsigned encode_pool_take_buffers(encode_pool *shared, unsigned wanted)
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

void encode_pool_return_buffers(encode_pool *shared, unsigned taken)
{
    assert(taken >= ENCODE_POOL_OWN_BUFFERS);
    atomic_fetch_add(&shared->spare_buffers, taken - ENCODE_POOL_OWN_BUFFERS);
}

static char *pop_idle_buffer(encode_pool *shared)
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

ckptd_code encode_pool_borrow_buffer(encode_pool *shared, char **borrowed, ckptd_error *error)
{
    *borrowed = pop_idle_buffer(shared);
    if (*borrowed == NULL) {
        *borrowed = pages_allocate(ENCODE_POOL_BUFFER_BYTES);
    }
    if (*borrowed == NULL) {
        return error_errno(error, errno, "allocating an output buffer");
    }
    return CKPTD_OK;
}

void encode_pool_give_back_buffer(encode_pool *shared, char *borrowed)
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

void encode_pool_free_idle_buffers(encode_pool *shared)
{
    for (char *each; (each = pop_idle_buffer(shared)) != NULL;) {
        munmap(each, ENCODE_POOL_BUFFER_BYTES);
    }
}

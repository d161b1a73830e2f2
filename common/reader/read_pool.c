/* Each thread takes the next task until none is left, and keeps the pack that it last read open.
 *
 * The first thread to fail stops the others, which notice after their current chunk, and its error
 * is the result. The user's interruption is such a failure, of the caller's thread. */
#include "common/reader/read_pool.h"

#include <assert.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "common/codec/copy.h"
#include "common/format/required_file.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/pages.h"
#include "common/util/thread.h"

/* Small reads are not worth the huge pages that zeroing a large buffer would cost. */
#define SMALL_JOB_BYTES MIB

#define WORKER_BYTES (CHUNK_BYTES + READ_POOL_BUFFER_BYTES)

typedef struct read_pool {
    const read_pool_input *input;
    read_task run;
    void *context;
    size_t task_count;
    uint64_t total_bytes;
    _Atomic size_t next_task;
    _Atomic uint64_t done_bytes;
    atomic_bool stopped;
    ckptd_error *failure; /* written by whoever sets `stopped` */
    uint64_t polled_ms;   /* the calling thread's */
} read_pool;

static ckptd_code take_tasks(read_worker *worker, ckptd_error *error)
{
    read_pool *pool = worker->pool;
    worker->decoder = chunk_decoder_create();
    worker->scratch = pages_allocate(WORKER_BYTES);
    if (worker->decoder == NULL || worker->scratch == NULL) {
        return error_no_memory(error);
    }
    worker->stored = worker->scratch + CHUNK_BYTES;
    if (pool->total_bytes < SMALL_JOB_BYTES) {
        madvise(worker->scratch, WORKER_BYTES, MADV_NOHUGEPAGE);
    }
    while (!atomic_load(&pool->stopped)) {
        const size_t task = atomic_fetch_add(&pool->next_task, 1);
        if (task >= pool->task_count) {
            break;
        }
        if (pool->run(pool->context, worker, task, error) != CKPTD_OK) {
            return read_worker_note_failure(worker, error);
        }
    }
    return CKPTD_OK;
}

static void run_worker(void *argument, unsigned number)
{
    read_pool *pool = argument;
    read_worker worker = {.pool = pool, .number = number};
    ckptd_error error;
    if (take_tasks(&worker, &error) != CKPTD_OK && !atomic_exchange(&pool->stopped, true)) {
        *pool->failure = error;
    }
    store_close(&worker.pack);
    chunk_decoder_free(worker.decoder);
    if (worker.scratch != NULL) {
        munmap(worker.scratch, WORKER_BYTES);
    }
}

unsigned read_pool_size(const read_pool_input *input, size_t task_count)
{
    return (unsigned)size_max(size_min(input->threads, task_count), 1);
}

static void report_progress(const read_pool *pool)
{
    const ckptd_hooks *hooks = pool->input->hooks;
    if (hooks->progress != NULL) {
        hooks->progress(hooks->user, atomic_load(&pool->done_bytes), pool->total_bytes);
    }
}

ckptd_code read_pool_run(const read_pool_input *input, size_t task_count, uint64_t total_bytes,
                         read_task run, void *context, ckptd_error *error)
{
    read_pool pool = {.input = input,
                      .run = run,
                      .context = context,
                      .task_count = task_count,
                      .total_bytes = total_bytes,
                      .failure = error};
    if (task_count > 0) {
        thread_team(read_pool_size(input, task_count), run_worker, &pool);
    }
    if (atomic_load(&pool.stopped)) {
        return error_code(error);
    }
    report_progress(&pool);
    return CKPTD_OK;
}

ckptd_code read_worker_note_failure(const read_worker *worker, const ckptd_error *error)
{
    if (error->code == CKPTD_ERR_DAMAGED || error->code == CKPTD_ERR_IO) {
        atomic_store(&worker->pool->input->failed_packs[worker->pack_number], true);
    }
    return error_code(error);
}

static ckptd_code open_pack(read_worker *worker, uint32_t pack, ckptd_error *error)
{
    if (worker->pack.state != NULL && worker->pack_number == pack) {
        return CKPTD_OK;
    }
    store_close(&worker->pack);
    worker->pack_number = pack;
    const read_pool_input *input = worker->pool->input;
    return checkpoint_index_open_pack(input->checkpoint, input->index, pack, &worker->pack, error);
}

ckptd_code read_worker_read(read_worker *worker, uint32_t pack, uint64_t offset, size_t size_bytes,
                            ckptd_error *error)
{
    assert(size_bytes <= READ_POOL_BUFFER_BYTES);
    TRY(open_pack(worker, pack, error));
    return store_read(&worker->pack, worker->stored, size_bytes, offset, error);
}

ckptd_code read_worker_count(read_worker *worker, const chunk_read *which, ckptd_error *error)
{
    read_pool *pool = worker->pool;
    atomic_fetch_add(&pool->done_bytes, which->raw_bytes);
    if (worker->number == 0 && clock_ms() - pool->polled_ms >= HOOKS_POLL_MS) {
        pool->polled_ms = clock_ms();
        report_progress(pool);
        TRY(hooks_check(pool->input->hooks, error));
    }
    if (atomic_load(&pool->stopped)) {
        return error_set(error, CKPTD_ERR_INTERRUPTED, "stopped");
    }
    return CKPTD_OK;
}

static ckptd_code blame_chunk(const read_worker *worker, const chunk_read *which,
                              ckptd_error *error)
{
    error_format_prefix(error, "tensor '%s', the chunk at byte %" PRIu64, which->part->name,
                        which->chunk->offset);
    return required_file_blame(&worker->pack, error);
}

static bool is_raw(const read_worker *worker, const chunk_read *which)
{
    return worker->pool->input->index->packs.items[which->chunk->pack].is_raw;
}

/* `hash` is that of the stored bytes, which in a stock file are the chunk itself. */
static ckptd_code check_raw(read_worker *worker, const chunk_read *which, hash128 hash,
                            ckptd_error *error)
{
    if (which->chunk->stored_bytes != which->raw_bytes || !hash_equal(hash, which->chunk->hash)) {
        error_format(error, CKPTD_ERR_DAMAGED, "its hash is wrong");
        return blame_chunk(worker, which, error);
    }
    return read_worker_count(worker, which, error);
}

ckptd_code read_worker_decode(read_worker *worker, const chunk_read *which, const char *stored,
                              void *raw, ckptd_error *error)
{
    if (is_raw(worker, which)) {
        const size_t size_bytes = size_min(which->chunk->stored_bytes, which->raw_bytes);
        return check_raw(worker, which, copy_and_hash(raw, stored, size_bytes), error);
    }
    if (chunk_decode(worker->decoder, stored, which->chunk->stored_bytes, raw, which->raw_bytes,
                     which->chunk->hash, error) != CKPTD_OK) {
        return blame_chunk(worker, which, error);
    }
    return read_worker_count(worker, which, error);
}

typedef struct chunk_in_pack {
    const store_object *pack;
    uint64_t offset;
    ckptd_error failure; /* of a read, which names the pack by itself */
} chunk_in_pack;

static ckptd_code read_step(void *context, void *bytes, size_t size, size_t offset,
                            ckptd_error *error)
{
    chunk_in_pack *from = context;
    if (store_read(from->pack, bytes, size, from->offset + offset, error) != CKPTD_OK) {
        from->failure = *error;
    }
    return from->failure.code;
}

ckptd_code read_worker_read_and_decode(read_worker *worker, const chunk_read *which, void *raw,
                                       ckptd_error *error)
{
    const chunk_place *chunk = which->chunk;
    TRY(open_pack(worker, chunk->pack, error));
    if (is_raw(worker, which)) {
        TRY(store_read(&worker->pack, raw, which->raw_bytes, chunk->offset, error));
        return check_raw(worker, which, hash_bytes(raw, which->raw_bytes), error);
    }
    /* A store across a network asks for large reads, since each is a round trip. */
    if (worker->pack.preferred_read_bytes > READ_POOL_STEP_BYTES) {
        TRY(read_worker_read(worker, chunk->pack, chunk->offset, chunk->stored_bytes, error));
        return read_worker_decode(worker, which, worker->stored, raw, error);
    }
    chunk_in_pack from = {.pack = &worker->pack, .offset = chunk->offset};
    const chunk_source stored = {read_step, &from, chunk->stored_bytes, READ_POOL_STEP_BYTES,
                                 (uint8_t *)worker->stored};
    if (chunk_decode_from(worker->decoder, &stored, raw, which->raw_bytes, chunk->hash, error) ==
        CKPTD_OK) {
        return read_worker_count(worker, which, error);
    }
    if (from.failure.code == CKPTD_OK) {
        return blame_chunk(worker, which, error);
    }
    *error = from.failure;
    return error_code(error);
}

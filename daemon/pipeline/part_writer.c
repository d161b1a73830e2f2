/* A part is written in this order: the draft of its index, side files, links to unchanged packs,
 * new packs, and last the index's name, which declares the part complete.
 *
 * What cannot be linked goes round a ring in batches, in order. Each step has a counter:
 *
 *     filled with chunks (this thread) -> started, once its data is in the slot: encoded and hashed
 *     (encode pool) -> placed in a pack (this thread), and written (I/O pool) -> retired
 *
 * Placing gives a batch its offset in a pack, so the files do not depend on which worker was
 * quickest. A pack is synced on the I/O pool while the next is written.
 *
 * The first failure wins, be it a task's, this thread's or the window's. Nothing is submitted after
 * it, and the batches in the ring only pass through the counters, so that no task outlives the
 * call. The caller discards the files. */
#include "daemon/pipeline/part_writer.h"

#include <assert.h>
#include <stdlib.h>

#include "common/format/names.h"
#include "common/format/side_file.h"
#include "common/util/clock.h"
#include "daemon/pipeline/batch.h"
#include "proto/message.h"

/* Raw bytes per pack. It bounds the time that one sync can take without visible progress. */
#ifndef PACK_RAW_BYTES
#define PACK_RAW_BYTES (128 * MIB)
#endif

typedef struct part_writer part_writer;

typedef struct writer_task {
    pool_task link;
    part_writer *owner;
    bool is_running; /* or queued; guarded by the window's mutex */
} writer_task;

typedef struct pack_file {
    writer_task syncing;
    file output;
    uint64_t size_bytes;
} pack_file;

typedef struct ring_entry {
    writer_task task; /* encoding, and then writing */
    batch work;
    uint64_t group_bytes; /* that its group had left, with this batch */
    bool ends_pack;
    bool is_encoded;   /* and not yet hashed; guarded by the window's mutex */
    hash128 pack_hash; /* if it ends one */
    pack_file *target; /* once it is placed; the entry that ends a pack owns it */
    uint64_t offset;
} ring_entry;

struct part_writer {
    hash_stream pack_hash; /* of the worker that is hashing */
    index_writer index;
    const part_writer_input *input;
    stream_window *window; /* one wait must hear of new data and of tasks, so they share its lock */
    chunk_list chunks;
    heartbeat alive;

    /* Guarded by the window's mutex. */
    ckptd_error failure; /* the first */
    bool is_hashing;
    uint64_t hashed;

    ring_entry *ring;
    unsigned ring_size;
    uint64_t filled;
    uint64_t started;
    uint64_t placed;
    uint64_t retired;

    chunk_group group;
    size_t cursor;
    uint64_t filled_offset;
    uint64_t pack_raw_bytes;

    pack_file *open_pack;
    pack_file *syncing_pack;
};

static ring_entry *entry_at(const part_writer *self, uint64_t count)
{
    return &self->ring[count % self->ring_size];
}

static void submit(part_writer *self, writer_task *task, pool *where,
                   void (*run)(pool_task *, unsigned))
{
    assert(!task->is_running);
    *task = (writer_task){.link.run = run, .owner = self, .is_running = true};
    pool_submit(where, &task->link);
}

static void fail(part_writer *self, const ckptd_error *error)
{
    pthread_mutex_lock(&self->window->mutex);
    if (self->failure.code == CKPTD_OK) {
        self->failure = *error;
    }
    pthread_mutex_unlock(&self->window->mutex);
}

/* The task may be freed or used again as soon as this unlocks. */
static void end_task(writer_task *task)
{
    stream_window *window = task->owner->window;
    pthread_mutex_lock(&window->mutex);
    task->is_running = false;
    pthread_cond_signal(&window->changed);
    pthread_mutex_unlock(&window->mutex);
}

/* A pack has no padding at its end. */
static size_t kept_bytes(const ring_entry *entry)
{
    if (entry->ends_pack) {
        return entry->work.stored_bytes;
    }
    return size_round_up(entry->work.stored_bytes, file_alignment());
}

/* A pack is hashed in order, by whichever worker finds the next batch ready. That is mostly the one
 * that has it in its cache, and never a thread that would take a core from the trainer. */
static void hash_in_order(part_writer *self, ring_entry *encoded)
{
    stream_window *window = self->window;
    pthread_mutex_lock(&window->mutex);
    encoded->is_encoded = true;
    while (!self->is_hashing && entry_at(self, self->hashed)->is_encoded) {
        ring_entry *next = entry_at(self, self->hashed++);
        self->is_hashing = true;
        pthread_mutex_unlock(&window->mutex);
        hash_update(&self->pack_hash, next->work.buffer, kept_bytes(next));
        if (next->ends_pack) {
            next->pack_hash = hash_digest(&self->pack_hash);
            hash_start(&self->pack_hash);
        }
        pthread_mutex_lock(&window->mutex);
        self->is_hashing = false;
        next->is_encoded = false;
        next->task.is_running = false;
        pthread_cond_signal(&window->changed);
    }
    pthread_mutex_unlock(&window->mutex);
}

static void encode_batch(pool_task *link, unsigned worker)
{
    ring_entry *entry = CONTAINER_OF(link, ring_entry, task.link);
    part_writer *self = entry->task.owner;
    const part_writer_input *input = self->input;
    batch_encode(&entry->work, input->layout, input->slot, self->window->ring_bytes, input->codec,
                 input->shared->encoders[worker], input->shared->scratches[worker]);
    hash_in_order(self, entry);
}

static void write_batch(pool_task *link, unsigned worker)
{
    (void)worker;
    ring_entry *entry = CONTAINER_OF(link, ring_entry, task.link);
    part_writer *self = entry->task.owner;
    const size_t size_bytes = size_round_up(entry->work.stored_bytes, file_alignment());
    rate_limit_await(&self->input->shared->writing, size_bytes, &self->alive);
    ckptd_error error;
    if (file_write(&entry->target->output, entry->work.buffer, size_bytes, entry->offset, &error) !=
        CKPTD_OK) {
        fail(self, &error);
    }
    end_task(&entry->task);
}

static void sync_pack(pool_task *link, unsigned worker)
{
    (void)worker;
    pack_file *pack = CONTAINER_OF(link, pack_file, syncing.link);
    ckptd_error error;
    if (file_truncate(&pack->output, pack->size_bytes, &error) != CKPTD_OK ||
        file_finish(&pack->output, &error) != CKPTD_OK) {
        fail(pack->syncing.owner, &error);
    }
    end_task(&pack->syncing);
}

static void free_pack(pack_file *pack)
{
    if (pack != NULL) {
        file_close(&pack->output);
        free(pack);
    }
}

static void await_syncing_pack(part_writer *self)
{
    pthread_mutex_lock(&self->window->mutex);
    while (self->syncing_pack != NULL && self->syncing_pack->syncing.is_running) {
        pthread_cond_wait(&self->window->changed, &self->window->mutex);
    }
    pthread_mutex_unlock(&self->window->mutex);
    free_pack(self->syncing_pack);
    self->syncing_pack = NULL;
}

/* Moves on to the next group if this one has no bytes left, and tells whether any has. */
static bool has_more_chunks(part_writer *self)
{
    if (self->group == GROUP_STABLE && self->chunks.group_bytes[GROUP_STABLE] == 0) {
        self->group = GROUP_VOLATILE;
        self->cursor = 0;
    }
    return self->chunks.group_bytes[self->group] > 0;
}

static ckptd_code fill_next(part_writer *self, ckptd_error *error)
{
    ring_entry *entry = entry_at(self, self->filled);
    batch *work = &entry->work;
    if (work->buffer == NULL) {
        TRY(encode_pool_borrow_buffer(self->input->shared, &work->buffer, error));
    }
    TRY(batch_fill(work, &self->chunks, self->group, &self->cursor, error));
    uint64_t *group_bytes = &self->chunks.group_bytes[self->group];
    assert(work->raw_bytes > 0 && work->raw_bytes <= *group_bytes);
    const uint64_t ring_bytes = self->window->ring_bytes;
    if (ring_bytes > 0 && work->end_offset - self->filled_offset > ring_bytes) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "the tensors lie too far apart for the ring");
    }
    self->filled_offset = work->end_offset;
    entry->group_bytes = *group_bytes;
    *group_bytes -= work->raw_bytes;
    self->pack_raw_bytes += work->raw_bytes;
    entry->ends_pack = *group_bytes == 0 || self->pack_raw_bytes >= PACK_RAW_BYTES;
    if (entry->ends_pack) {
        self->pack_raw_bytes = 0;
    }
    entry->target = NULL;
    self->filled++;
    return CKPTD_OK;
}

static ckptd_code create_pack(part_writer *self, uint64_t group_bytes, ckptd_error *error)
{
    self->open_pack = calloc(1, sizeof *self->open_pack);
    if (self->open_pack == NULL) {
        return error_no_memory(error);
    }
    file *output = &self->open_pack->output;
    const short_name name = name_pack(self->input->rank, (uint32_t)self->chunks.packs.count);
    TRY(file_create(self->input->save, name.text, true, output, error));
    if (group_bytes > CHUNK_BYTES) {
        file_reserve(output, size_min(group_bytes, PACK_RAW_BYTES) + CHUNK_BYTES);
    }
    return CKPTD_OK;
}

static ckptd_code place(part_writer *self, ring_entry *entry, ckptd_error *error)
{
    const batch *work = &entry->work;
    const bool ends_group = entry->group_bytes == work->raw_bytes;
    stream_window_consume(self->window, ends_group ? self->window->data_bytes : work->end_offset);
    if (self->open_pack == NULL) {
        TRY(create_pack(self, entry->group_bytes, error));
    }
    pack_file *target = self->open_pack;
    entry->offset = target->size_bytes;
    assert(entry->offset % file_alignment() == 0);
    batch_place(work, &self->chunks, (uint32_t)self->chunks.packs.count, entry->offset);
    target->size_bytes += kept_bytes(entry);
    if (entry->ends_pack) {
        const file_record record = {target->size_bytes, entry->pack_hash};
        if (!array_push(&self->chunks.packs, record)) {
            return error_no_memory(error);
        }
        self->open_pack = NULL;
    }
    entry->target = target;
    submit(self, &entry->task, self->input->io, write_batch);
    return CKPTD_OK;
}

static void retire(part_writer *self, ring_entry *entry)
{
    atomic_fetch_add(self->input->done_bytes, entry->work.raw_bytes);
    if (entry->ends_pack) {
        await_syncing_pack(self);
        self->syncing_pack = entry->target;
        submit(self, &entry->target->syncing, self->input->io, sync_pack);
    }
}

typedef enum ring_step {
    STEP_FILL,
    STEP_START,
    STEP_PLACE,
    STEP_RETIRE,
    STEP_WAIT,
    STEP_END
} ring_step;

/* The caller holds the window's mutex. */
static ring_step choose_step(const part_writer *self, bool has_more, bool has_failed)
{
    assert(self->retired <= self->placed && self->placed <= self->started &&
           self->started <= self->filled && self->filled - self->retired <= self->ring_size);
    if (self->started < self->filled &&
        (has_failed ||
         entry_at(self, self->started)->work.end_offset <= self->window->filled_bytes)) {
        return STEP_START;
    }
    if (has_more && !has_failed && self->filled - self->retired < self->ring_size) {
        return STEP_FILL;
    }
    if (self->retired < self->placed && !entry_at(self, self->retired)->task.is_running) {
        return STEP_RETIRE;
    }
    if (self->placed < self->started && !entry_at(self, self->placed)->task.is_running) {
        return STEP_PLACE;
    }
    return self->retired < self->filled ? STEP_WAIT : STEP_END;
}

static ring_step await_step(part_writer *self, bool *has_failed)
{
    const bool has_more = has_more_chunks(self);
    stream_window *window = self->window;
    pthread_mutex_lock(&window->mutex);
    for (;;) {
        if (window->failure.code != CKPTD_OK && self->failure.code == CKPTD_OK) {
            self->failure = window->failure;
        }
        *has_failed = self->failure.code != CKPTD_OK;
        const ring_step step = choose_step(self, has_more, *has_failed);
        if (step != STEP_WAIT) {
            pthread_mutex_unlock(&window->mutex);
            return step;
        }
        pthread_cond_wait(&window->changed, &window->mutex);
    }
}

static ckptd_code take_step(part_writer *self, ring_step step, ckptd_error *error)
{
    if (step == STEP_FILL) {
        return fill_next(self, error);
    }
    if (step == STEP_PLACE) {
        return place(self, entry_at(self, self->placed++), error);
    }
    if (step == STEP_START) {
        ring_entry *entry = entry_at(self, self->started++);
        submit(self, &entry->task, self->input->shared->workers, encode_batch);
    } else {
        retire(self, entry_at(self, self->retired++));
    }
    return CKPTD_OK;
}

/* What is left of a step after a failure. */
static void skip_step(part_writer *self, ring_step step)
{
    assert(step != STEP_FILL);
    if (step == STEP_START) {
        self->started++;
    } else if (step == STEP_PLACE) {
        self->placed++;
    } else {
        const ring_entry *entry = entry_at(self, self->retired++);
        if (entry->ends_pack) {
            free_pack(entry->target);
        }
    }
}

static void run_ring(part_writer *self)
{
    hash_start(&self->pack_hash);
    bool has_failed = false;
    for (ring_step step; (step = await_step(self, &has_failed)) != STEP_END;) {
        ckptd_error error;
        if (has_failed) {
            skip_step(self, step);
        } else if (take_step(self, step, &error) != CKPTD_OK) {
            fail(self, &error);
        }
    }
    await_syncing_pack(self);
    assert(has_failed || self->open_pack == NULL);
    free_pack(self->open_pack);
}

static ckptd_code write_packs(part_writer *self, ckptd_error *error)
{
    encode_pool *shared = self->input->shared;
    const uint64_t *group_bytes = self->chunks.group_bytes;
    const uint64_t usable =
        (group_bytes[GROUP_STABLE] + group_bytes[GROUP_VOLATILE]) / CHUNK_BYTES + 1;
    self->ring_size =
        encode_pool_take_buffers(shared, (unsigned)size_min(shared->save_buffers, usable));
    self->ring = calloc(self->ring_size, sizeof *self->ring);
    if (self->ring == NULL) {
        encode_pool_return_buffers(shared, self->ring_size);
        return error_no_memory(error);
    }
    run_ring(self);
    for (unsigned i = 0; i < self->ring_size && self->ring[i].work.buffer != NULL; i++) {
        encode_pool_give_back_buffer(shared, self->ring[i].work.buffer);
    }
    free(self->ring);
    encode_pool_return_buffers(shared, self->ring_size);
    *error = self->failure;
    return self->failure.code;
}

static ckptd_code link_packs(part_writer *self, ckptd_error *error)
{
    const part_writer_input *input = self->input;
    /* Windows are gone before it is known whether their pack could have been linked. */
    if (self->window->ring_bytes > 0) {
        dedup_skip(input->history);
        return CKPTD_OK;
    }
    const dedup_input asked = {.encoders = input->shared,
                               .io = input->io,
                               .run = input->run,
                               .checkpoints = input->list,
                               .epoch = input->epoch,
                               .save = input->save,
                               .model_name = self->index.draft.name,
                               .rank = input->rank,
                               .meta = input->meta,
                               .codec = input->codec,
                               .slot = input->slot,
                               .alive = &self->alive,
                               .done_bytes = input->done_bytes,
                               .warning = input->warning};
    return dedup_link_unchanged(input->history, &asked, &self->chunks, error);
}

static ckptd_code write_part(part_writer *self, ckptd_error *error)
{
    const part_writer_input *input = self->input;
    TRY(index_begin(&self->index, input->save, input->rank, input->meta,
                    message_codec_name(input->codec), error));
    for (size_t i = 0; i < input->file_count; i++) {
        file_record record;
        rate_limit_await(&input->shared->writing, input->files[i].size_bytes, &self->alive);
        TRY(side_file_write(input->save, &input->files[i], &record, error));
        index_add_file(&self->index, input->files[i].name, &record);
    }
    TRY(link_packs(self, error));
    TRY(write_packs(self, error));
    dedup_remember(input->history, &self->chunks);
    TRY(chunk_list_index(&self->chunks, &self->index, error));
    return index_finish(&self->index, error);
}

ckptd_code part_writer_write(const part_writer_input *input, ckptd_error *error)
{
    part_writer self = {.input = input,
                        .window = input->window,
                        .chunks = chunk_list_begin(input->layout),
                        .alive = {input->heartbeats, &self.index.draft, clock_ms()},
                        .group = GROUP_STABLE};
    const ckptd_code code = write_part(&self, error);
    index_writer_free(&self.index);
    chunk_list_free(&self.chunks);
    return code;
}

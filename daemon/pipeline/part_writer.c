/* What cannot be linked goes round a ring in batches, in order:
 *
 *     filled here -> encoded and hashed on the shared pool once its data is there -> placed here
 *     -> written on the run's pool -> retired
 *
 * Placing gives a batch its offset in a pack, so the files do not depend on which worker was
 * quickest. */
#include "daemon/pipeline/part_writer.h"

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

typedef struct writer writer;

/* Work that is out on a pool. */
typedef struct errand {
    pool_task task;
    writer *owner;
    bool out; /* guarded by the feed's mutex */
} errand;

typedef struct pack {
    errand finishing;
    file output;
    uint64_t size_bytes;
} pack;

typedef struct stage {
    errand working;
    batch work;
    uint64_t route_bytes; /* that its route had left, with this batch */
    bool ends_pack;
    bool is_encoded;   /* and not yet hashed; guarded by the feed's mutex */
    hash128 pack_hash; /* if it ends one */
    pack *target;      /* once it is placed; the stage that ends a pack owns it */
    uint64_t offset;
} stage;

struct writer {
    hash_stream pack_hash; /* of the worker that is hashing */
    index_writer index;
    const part_writer_input *input;
    chunk_list parcels;
    pulse life;

    /* Guarded by the feed's mutex. */
    ckptd_error failure; /* the first */
    bool is_hashing;
    uint64_t hashed;

    stage *ring;
    unsigned ring_size;
    uint64_t filled;
    uint64_t started;
    uint64_t placed;
    uint64_t retired;

    chunk_list_route route;
    size_t cursor;
    uint64_t filled_offset;
    uint64_t pack_raw_bytes;

    pack *open_pack;
    pack *syncing_pack;
};

static void note_result(writer *self, ckptd_code code, const ckptd_error *error, errand *back)
{
    pthread_mutex_lock(&self->input->data->mutex);
    if (code != CKPTD_OK && self->failure.code == CKPTD_OK) {
        self->failure = *error;
    }
    if (back != NULL) {
        back->out = false;
        pthread_cond_signal(&self->input->data->changed);
    }
    pthread_mutex_unlock(&self->input->data->mutex);
}

static void send_out(writer *self, errand *work, pool *where, void (*run)(pool_task *, unsigned))
{
    *work = (errand){.task.run = run, .owner = self, .out = true};
    pool_submit(where, &work->task);
}

/* A pack has no padding at its end. */
static size_t kept_bytes(const stage *item)
{
    return item->ends_pack ? item->work.stored_bytes
                           : size_round_up(item->work.stored_bytes, file_alignment());
}

/* A pack is hashed in order, by whichever worker finds the next batch ready. That is mostly the one
 * that has it in its cache, and never a thread that would take a core from the trainer. */
static void hash_in_order(writer *self, stage *encoded)
{
    feed *data = self->input->data;
    pthread_mutex_lock(&data->mutex);
    encoded->is_encoded = true;
    while (!self->is_hashing && self->ring[self->hashed % self->ring_size].is_encoded) {
        stage *next = &self->ring[self->hashed++ % self->ring_size];
        self->is_hashing = true;
        pthread_mutex_unlock(&data->mutex);
        hash_update(&self->pack_hash, next->work.buffer, kept_bytes(next));
        if (next->ends_pack) {
            next->pack_hash = hash_digest(&self->pack_hash);
            hash_start(&self->pack_hash);
        }
        pthread_mutex_lock(&data->mutex);
        self->is_hashing = next->is_encoded = next->working.out = false;
        pthread_cond_signal(&data->changed);
    }
    pthread_mutex_unlock(&data->mutex);
}

static void run_encode(pool_task *task, unsigned worker)
{
    stage *item = CONTAINER_OF(task, stage, working.task);
    const part_writer_input *input = item->working.owner->input;
    batch_encode(&item->work, input->layout, input->slot, input->data->ring_bytes, input->codec,
                 input->shared->encoders[worker], input->shared->scratches[worker]);
    hash_in_order(item->working.owner, item);
}

static void run_write(pool_task *task, unsigned worker)
{
    (void)worker;
    stage *item = CONTAINER_OF(task, stage, working.task);
    writer *self = item->working.owner;
    const size_t size_bytes = size_round_up(item->work.stored_bytes, file_alignment());
    rate_limit_await(&self->input->shared->writing, size_bytes, &self->life);
    ckptd_error error;
    const ckptd_code code =
        file_write(&item->target->output, item->work.buffer, size_bytes, item->offset, &error);
    note_result(self, code, &error, &item->working);
}

static void session_finish(pool_task *task, unsigned worker)
{
    (void)worker;
    pack *ended = CONTAINER_OF(task, pack, finishing.task);
    ckptd_error error;
    ckptd_code code = file_truncate(&ended->output, ended->size_bytes, &error);
    if (code == CKPTD_OK) {
        code = file_finish(&ended->output, &error);
    }
    note_result(ended->finishing.owner, code, &error, &ended->finishing);
}

static void free_pack(pack *old)
{
    if (old != NULL) {
        file_close(&old->output);
        free(old);
    }
}

static void await_syncing_pack(writer *self)
{
    pthread_mutex_lock(&self->input->data->mutex);
    while (self->syncing_pack != NULL && self->syncing_pack->finishing.out) {
        pthread_cond_wait(&self->input->data->changed, &self->input->data->mutex);
    }
    pthread_mutex_unlock(&self->input->data->mutex);
    free_pack(self->syncing_pack);
    self->syncing_pack = NULL;
}

/* Moves on to the next route if this one has no bytes left, and tells whether any has. */
static bool has_more(writer *self)
{
    if (self->route == ROUTE_STEADY && self->parcels.route_bytes[ROUTE_STEADY] == 0) {
        self->route = ROUTE_CHANGING;
        self->cursor = 0;
    }
    return self->parcels.route_bytes[self->route] > 0;
}

static ckptd_code fill(writer *self, ckptd_error *error)
{
    stage *item = &self->ring[self->filled % self->ring_size];
    batch *work = &item->work;
    if (work->buffer == NULL) {
        TRY(encode_pool_borrow_buffer(self->input->shared, &work->buffer, error));
    }
    TRY(batch_fill(work, &self->parcels, self->route, &self->cursor, error));
    const uint64_t ring_bytes = self->input->data->ring_bytes;
    if (ring_bytes > 0 && work->end_offset - self->filled_offset > ring_bytes) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "the tensors lie too far apart for the ring");
    }
    self->filled_offset = work->end_offset;
    item->route_bytes = self->parcels.route_bytes[self->route];
    self->parcels.route_bytes[self->route] -= work->raw_bytes;
    self->pack_raw_bytes += work->raw_bytes;
    item->ends_pack =
        item->route_bytes == work->raw_bytes || self->pack_raw_bytes >= PACK_RAW_BYTES;
    self->pack_raw_bytes = item->ends_pack ? 0 : self->pack_raw_bytes;
    item->target = NULL;
    self->filled++;
    return CKPTD_OK;
}

static ckptd_code open_pack(writer *self, uint64_t route_bytes, ckptd_error *error)
{
    pack *opened = self->open_pack = calloc(1, sizeof *opened);
    if (opened == NULL) {
        return error_no_memory(error);
    }
    const short_name name = name_pack(self->input->rank, (uint32_t)self->parcels.packs.count);
    TRY(file_create(self->input->save, name.text, true, &opened->output, error));
    if (route_bytes > CHUNK_BYTES) {
        file_reserve(&opened->output, size_min(route_bytes, PACK_RAW_BYTES) + CHUNK_BYTES);
    }
    return CKPTD_OK;
}

static ckptd_code place(writer *self, stage *item, ckptd_error *error)
{
    feed *data = self->input->data;
    const batch *work = &item->work;
    stream_window_consume(data, item->route_bytes == work->raw_bytes ? data->data_bytes
                                                                     : work->end_offset);
    if (self->open_pack == NULL) {
        TRY(open_pack(self, item->route_bytes, error));
    }
    pack *target = self->open_pack;
    item->offset = target->size_bytes;
    batch_place(work, &self->parcels, (uint32_t)self->parcels.packs.count, item->offset);
    target->size_bytes += kept_bytes(item);
    if (item->ends_pack) {
        const file_record record = {target->size_bytes, item->pack_hash};
        if (!array_push(&self->parcels.packs, record)) {
            return error_no_memory(error);
        }
        self->open_pack = NULL;
    }
    item->target = target;
    send_out(self, &item->working, self->input->io, run_write);
    return CKPTD_OK;
}

static void retire(writer *self, stage *item, bool failed)
{
    if (failed) {
        free_pack(item->ends_pack ? item->target : NULL);
        return;
    }
    atomic_fetch_add(self->input->done_bytes, item->work.raw_bytes);
    if (item->ends_pack) {
        await_syncing_pack(self);
        self->syncing_pack = item->target;
        send_out(self, &item->target->finishing, self->input->io, session_finish);
    }
}

typedef enum move { MOVE_FILL, MOVE_START, MOVE_PLACE, MOVE_RETIRE, MOVE_END } move;

/* Waits until something can be done. After a failure, batches only drain out of the ring. */
static move next_move(writer *self, bool *failed)
{
    const bool more = has_more(self);
    move next = MOVE_END;
    pthread_mutex_lock(&self->input->data->mutex);
    for (;;) {
        const feed *data = self->input->data;
        if (data->breakage.code != CKPTD_OK && self->failure.code == CKPTD_OK) {
            self->failure = data->breakage;
        }
        *failed = self->failure.code != CKPTD_OK;
        if (self->started < self->filled &&
            (*failed ||
             self->ring[self->started % self->ring_size].work.end_offset <= data->filled_bytes)) {
            next = MOVE_START;
        } else if (more && !*failed && self->filled - self->retired < self->ring_size) {
            next = MOVE_FILL;
        } else if (self->retired < self->placed &&
                   !self->ring[self->retired % self->ring_size].working.out) {
            next = MOVE_RETIRE;
        } else if (self->placed < self->started &&
                   !self->ring[self->placed % self->ring_size].working.out) {
            next = MOVE_PLACE;
        } else if (self->retired < self->filled) {
            pthread_cond_wait(&self->input->data->changed, &self->input->data->mutex);
            continue;
        }
        break;
    }
    pthread_mutex_unlock(&self->input->data->mutex);
    return next;
}

static void turn_ring(writer *self)
{
    bool failed = false;
    for (move next; (next = next_move(self, &failed)) != MOVE_END;) {
        ckptd_error error;
        ckptd_code code = CKPTD_OK;
        if (next == MOVE_FILL) {
            code = fill(self, &error);
        } else if (next == MOVE_START) {
            stage *item = &self->ring[self->started++ % self->ring_size];
            if (!failed) {
                send_out(self, &item->working, self->input->shared->workers, run_encode);
            }
        } else if (next == MOVE_PLACE) {
            stage *item = &self->ring[self->placed++ % self->ring_size];
            code = failed ? CKPTD_OK : place(self, item, &error);
        } else {
            retire(self, &self->ring[self->retired++ % self->ring_size], failed);
        }
        note_result(self, code, &error, NULL);
    }
    await_syncing_pack(self);
    free_pack(self->open_pack);
}

static ckptd_code write_packs(writer *self, ckptd_error *error)
{
    compute *shared = self->input->shared;
    const uint64_t *route_bytes = self->parcels.route_bytes;
    const uint64_t usable =
        (route_bytes[ROUTE_STEADY] + route_bytes[ROUTE_CHANGING]) / CHUNK_BYTES + 1;
    self->ring_size =
        encode_pool_take_buffers(shared, (unsigned)size_min(shared->save_buffers, usable));
    self->ring = calloc(self->ring_size, sizeof *self->ring);
    if (self->ring == NULL) {
        encode_pool_return_buffers(shared, self->ring_size);
        return error_no_memory(error);
    }
    hash_start(&self->pack_hash);
    turn_ring(self);
    for (unsigned i = 0; i < self->ring_size && self->ring[i].work.buffer != NULL; i++) {
        encode_pool_give_back_buffer(shared, self->ring[i].work.buffer);
    }
    free(self->ring);
    encode_pool_return_buffers(shared, self->ring_size);
    *error = self->failure;
    return self->failure.code;
}

static ckptd_code write_part(writer *self, ckptd_error *error)
{
    const part_writer_input *input = self->input;
    TRY(index_begin(&self->index, input->save, input->rank, input->meta,
                    message_codec_name(input->codec), error));
    for (size_t i = 0; i < input->file_count; i++) {
        file_record record;
        rate_limit_await(&input->shared->writing, input->files[i].size_bytes, &self->life);
        TRY(side_file_write(input->save, &input->files[i], &record, error));
        index_add_file(&self->index, input->files[i].name, &record);
    }
    TRY(pack_link_unchanged(input, &self->parcels, &self->life, error));
    TRY(write_packs(self, error));
    pack_link_remember(input->memory, &self->parcels);
    TRY(chunk_list_index(&self->parcels, &self->index, error));
    return index_finish(&self->index, error);
}

ckptd_code part_writer_write(const part_writer_input *input, ckptd_error *error)
{
    writer self = {.input = input,
                   .parcels = chunk_list_begin(input->layout),
                   .life = {input->beats, &self.index.draft, clock_ms()},
                   .route = ROUTE_STEADY};
    const ckptd_code code = write_part(&self, error);
    index_writer_free(&self.index);
    chunk_list_free(&self.parcels);
    return code;
}

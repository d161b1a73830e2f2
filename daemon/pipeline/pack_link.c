#include "daemon/pipeline/pack_link.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/simd/kernels.h"
#include "common/format/names.h"
#include "common/format/required_file.h"
#include "common/util/clock.h"
#include "daemon/os/log.h"
#include "daemon/pipeline/base_index.h"
#include "daemon/pipeline/part_writer.h"

/* Less is not worth a file of its own, nor the sharing of damage. */
#ifndef REUSE_MIN_BYTES
#define REUSE_MIN_BYTES (64 * KIB)
#endif

enum { REFUSAL_MS = 3600000 };

/* A pack of the earlier checkpoint, on its way to being linked. */
typedef struct candidate {
    pool_task task;
    struct linker *owner;
    uint32_t number;
    bool is_viable;
    verified_pack proof;
} candidate;

typedef struct linker {
    const part_writer_input *input;
    chunk_list *list;
    pulse *life;
    base_index_part earlier;
    candidate *candidates; /* by pack */
    struct stat model;     /* of a file that this save has made */

    /* Guarded by the feed's mutex. */
    unsigned running;
    size_t damaged_count;
    ckptd_error damage; /* the first */
} linker;

static void come_back(candidate *done, const ckptd_error *damage)
{
    linker *self = done->owner;
    feed *data = self->input->data;
    pthread_mutex_lock(&data->mutex);
    if (damage != NULL && self->damaged_count++ == 0) {
        self->damage = *damage;
    }
    self->running--;
    pthread_cond_signal(&data->changed);
    pthread_mutex_unlock(&data->mutex);
}

static void await_fewer(linker *self, unsigned than, unsigned then_added)
{
    feed *data = self->input->data;
    pthread_mutex_lock(&data->mutex);
    while (self->running >= than) {
        pthread_cond_wait(&data->changed, &data->mutex);
    }
    self->running += then_added;
    pthread_mutex_unlock(&data->mutex);
    heartbeat_send(self->life);
}

/* Runs a test on each viable candidate, `width` at a time, so that other runs get their turns. */
static void sift(linker *self, pool *where, unsigned width, void (*run)(pool_task *, unsigned))
{
    for (size_t i = 0; i < self->earlier.packs.count; i++) {
        if (self->candidates[i].is_viable) {
            await_fewer(self, width, 1);
            self->candidates[i].task.run = run;
            pool_submit(where, &self->candidates[i].task);
        }
    }
    await_fewer(self, 1, 0);
}

/* With no marks to go by, as after a restart, any pack may be unchanged. */
static bool is_promising(const linker *self, const base_index_pack *pack)
{
    bool promising = !pack->is_unfit && pack->raw_bytes >= REUSE_MIN_BYTES;
    const bool has_marks = self->input->memory->marks.items != NULL;
    for (size_t at = pack->first; promising && has_marks && at != BASE_INDEX_END;
         at = self->earlier.next[at]) {
        promising = self->list->all.items[at].route == ROUTE_STEADY;
    }
    return promising;
}

/* Once the pack is out of the question, it goes on only with the parcels that are routed as steady:
 * one that has changed would keep the new pack from being linked the next time. */
static void run_compare(pool_task *task, unsigned worker)
{
    candidate *pack = CONTAINER_OF(task, candidate, task);
    const linker *self = pack->owner;
    const base_index_pack *source = &self->earlier.packs.items[pack->number];
    pack->is_viable = is_promising(self, source);
    for (size_t at = source->first; at != BASE_INDEX_END; at = self->earlier.next[at]) {
        chunk_desc *each = &self->list->all.items[at];
        if (!pack->is_viable && each->route != ROUTE_STEADY) {
            continue;
        }
        const char *raw = chunk_list_bytes(self->list->layout, each, self->input->slot, 0,
                                           each->raw_bytes, self->input->shared->scratches[worker]);
        each->has_changed = !hash_equal(hash_bytes(raw, each->raw_bytes), each->place.hash);
        pack->is_viable &= !each->has_changed;
        /* The flag was its tensor's, whose NaN may have been in a chunk that has changed. */
        each->has_nan = each->has_nan &&
                        kernels_best()->has_nan(self->list->layout->tensors[each->tensor].dtype,
                                                raw, each->raw_bytes);
    }
    come_back(pack, NULL);
}

static int compare_proofs(const void *left, const void *right)
{
    return memcmp(left, right, offsetof(verified_pack, checked_ms));
}

static verified_pack proof_for(const struct stat *status, const file_record *record)
{
    return (verified_pack){status->st_ino,
                           (uint64_t)status->st_mtim.tv_sec * NS_PER_S +
                               (uint64_t)status->st_mtim.tv_nsec,
                           record->hash, clock_ms()};
}

static ckptd_code hash_file(const linker *self, const file *opened, const file_record *record,
                            ckptd_error *error)
{
    char *bytes = NULL;
    TRY(encode_pool_borrow_buffer(self->input->shared, &bytes, error));
    hash_stream stream;
    hash_start(&stream);
    file_bypass_cache(opened);
    ckptd_code code = CKPTD_OK;
    for (uint64_t at = 0; code == CKPTD_OK && at < record->size_bytes; at += CHUNK_BYTES) {
        const size_t size = size_min(record->size_bytes - at, CHUNK_BYTES);
        code = file_read_uncached(opened, bytes, size, at, error);
        hash_update(&stream, bytes, code == CKPTD_OK ? size : 0);
        heartbeat_send(self->life);
    }
    encode_pool_give_back_buffer(self->input->shared, bytes);
    if (code != CKPTD_OK || hash_equal(hash_digest(&stream), record->hash)) {
        return code;
    }
    error_format(error, CKPTD_ERR_DAMAGED, "its hash is wrong");
    return required_file_blame(opened, error);
}

static ckptd_code prove(const linker *self, candidate *pack, ckptd_error *error)
{
    const folder *checkpoint = &self->earlier.checkpoint;
    const file_record *record = &self->earlier.packs.items[pack->number].record;
    const short_name name = name_pack(self->input->rank, pack->number);
    struct stat status;
    TRY(folder_stat(checkpoint, name.text, &status, error));
    if (status.st_mode != self->model.st_mode || status.st_uid != self->model.st_uid ||
        status.st_gid != self->model.st_gid) {
        return error_set(error, CKPTD_ERR_MISMATCH, "a link would have another mode or owner");
    }
    pack->proof = proof_for(&status, record);
    const pack_link_memory *memory = self->input->memory;
    const verified_pack *known = memory->proofs.count == 0
                                     ? NULL
                                     : bsearch(&pack->proof, memory->proofs.items,
                                               memory->proofs.count, sizeof *known, compare_proofs);
    if (known != NULL && (uint64_t)status.st_size == record->size_bytes &&
        pack->proof.checked_ms - known->checked_ms < self->input->shared->link_check_ms) {
        pack->proof = *known;
        return CKPTD_OK;
    }
    file opened;
    TRY(required_file_open(checkpoint, name.text, record->size_bytes, &opened, error));
    const ckptd_code code = hash_file(self, &opened, record, error);
    file_close(&opened);
    return code;
}

static void run_prove(pool_task *task, unsigned worker)
{
    (void)worker;
    candidate *pack = CONTAINER_OF(task, candidate, task);
    ckptd_error error;
    const ckptd_code code = prove(pack->owner, pack, &error);
    pack->is_viable = code == CKPTD_OK;
    come_back(pack, code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_IO ? &error : NULL);
}

static void note_refusal(const linker *self, int number)
{
    if (number == EPERM || number == EXDEV || number == EOPNOTSUPP || number == ENOSYS) {
        self->input->memory->refused_until_ms = clock_ms() + REFUSAL_MS;
        ckptd_error cause;
        error_format_errno(&cause, number, "%s takes no hard links", self->input->run->path);
        log_line(LOG_LEVEL_INFO, "%s; unchanged data is written again", cause.message);
    }
}

static ckptd_code link_pack(const linker *self, candidate *pack, ckptd_error *error)
{
    const part_writer_input *input = self->input;
    chunk_list *list = self->list;
    const base_index_pack *source = &self->earlier.packs.items[pack->number];
    const uint32_t own_number = (uint32_t)list->packs.count;
    const short_name name = name_pack(input->rank, own_number);
    const int number =
        folder_hard_link(&self->earlier.checkpoint, name_pack(input->rank, pack->number).text,
                         input->save, name.text);
    struct stat status;
    if (number != 0 || folder_stat(input->save, name.text, &status, error) != CKPTD_OK ||
        status.st_ino != pack->proof.inode) {
        note_refusal(self, number);
        return folder_remove(input->save, name.text, error); /* NFS may have made it after all */
    }
    if (!array_push(&list->packs, source->record) ||
        !array_push(&input->memory->proofs, pack->proof)) {
        return error_no_memory(error);
    }
    list->linked_packs++;
    for (size_t at = source->first; at != BASE_INDEX_END; at = self->earlier.next[at]) {
        list->all.items[at].place.pack = own_number;
        chunk_list_reroute(list, &list->all.items[at], ROUTE_LINKED);
    }
    atomic_fetch_add(input->done_bytes, source->raw_bytes);
    return CKPTD_OK;
}

/* The count of a file's names is its own to sync, and so are the bytes of a checkpoint that someone
 * copied into the run. The names are synced with the folder. */
static ckptd_code sync_links(const linker *self, ckptd_error *error)
{
    for (size_t i = 0; i < self->list->linked_packs; i++) {
        file opened;
        TRY(required_file_open(self->input->save, name_pack(self->input->rank, (uint32_t)i).text,
                               self->list->packs.items[i].size_bytes, &opened, error));
        TRY(file_finish(&opened, error));
        heartbeat_send(self->life);
    }
    return CKPTD_OK;
}

static ckptd_code link_viable(const linker *self, ckptd_error *error)
{
    pack_link_memory *memory = self->input->memory;
    memory->proofs.count = 0;
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < self->earlier.packs.count; i++) {
        if (self->candidates[i].is_viable && clock_ms() >= memory->refused_until_ms) {
            code = link_pack(self, &self->candidates[i], error);
        }
    }
    if (memory->proofs.count > 1) {
        qsort(memory->proofs.items, memory->proofs.count, sizeof(verified_pack), compare_proofs);
    }
    return code == CKPTD_OK ? sync_links(self, error) : code;
}

static void warn_of_damage(const linker *self)
{
    ckptd_error *warning = self->input->warning;
    *warning = self->damage;
    if (self->damaged_count > 1) {
        error_format_suffix(warning, " (and so for %zu more packs)", self->damaged_count - 1);
    }
    error_format_suffix(warning,
                        ". Step %lld gets a fresh copy from memory, but earlier checkpoints may "
                        "share the file: see `ckptctl verify %s`",
                        (long long)self->input->meta->step, self->input->run->path);
}

static ckptd_code link_earlier(linker *self, ckptd_error *error)
{
    const part_writer_input *input = self->input;
    self->candidates = calloc(self->earlier.packs.count + 1, sizeof *self->candidates);
    if (self->candidates == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < self->earlier.packs.count; i++) {
        self->candidates[i] = (candidate){.owner = self, .number = (uint32_t)i, .is_viable = true};
    }
    sift(self, input->shared->workers, input->shared->worker_count + 1, run_compare);
    const unsigned buffers = encode_pool_take_buffers(input->shared, input->shared->io_threads);
    sift(self, input->io, buffers, run_prove);
    encode_pool_return_buffers(input->shared, buffers);
    if (self->damaged_count > 0) {
        warn_of_damage(self);
    }
    const ckptd_code code = link_viable(self, error);
    free(self->candidates);
    return code;
}

static bool is_worth_a_look(const pack_link_memory *memory, const chunk_list *list)
{
    uint64_t same_bytes = 0;
    for (size_t i = 0; i < list->all.count; i++) {
        const chunk_desc *each = &list->all.items[i];
        same_bytes += each->looks_same || memory->marks.items == NULL ? each->raw_bytes : 0;
    }
    return same_bytes >= REUSE_MIN_BYTES;
}

static void route_the_rest(chunk_list *list)
{
    for (size_t i = 0; i < list->all.count; i++) {
        if (list->all.items[i].has_changed) {
            chunk_list_reroute(list, &list->all.items[i], ROUTE_CHANGING);
        }
    }
    const bool are_few = list->route_bytes[ROUTE_STEADY] < REUSE_MIN_BYTES;
    for (size_t i = 0; are_few && i < list->all.count; i++) {
        if (list->all.items[i].route == ROUTE_STEADY) {
            chunk_list_reroute(list, &list->all.items[i], ROUTE_CHANGING);
        }
    }
}

ckptd_code pack_link_unchanged(const part_writer_input *input, chunk_list *list, pulse *life,
                               ckptd_error *error)
{
    pack_link_memory *memory = input->memory;
    fingerprint_free(&memory->fresh_marks);
    /* Windows are gone before it is known whether their pack could have been linked. */
    if (!input->shared->links || input->data->ring_bytes > 0 ||
        clock_ms() < memory->refused_until_ms) {
        return CKPTD_OK;
    }
    if (memory->doubts != input->doubts) {
        memory->doubts = input->doubts;
        memory->proofs.count = 0;
    }
    TRY(chunk_list_cut(list, SIZE_MAX, error));
    TRY(fingerprint_take(&memory->marks, list, input->slot, &memory->fresh_marks, error));
    linker self = {.input = input, .list = list, .life = life, .earlier.checkpoint.fd = -1};
    ckptd_error ignored;
    const bool has_earlier =
        is_worth_a_look(memory, list) &&
        folder_stat(input->save, life->witness->name, &self.model, &ignored) == CKPTD_OK &&
        base_index_load(input->run, input->rank, input->codec, list, &self.earlier, &ignored) ==
            CKPTD_OK;
    const ckptd_code code = has_earlier ? link_earlier(&self, error) : CKPTD_OK;
    base_index_free(&self.earlier);
    route_the_rest(list);
    return code;
}

void pack_link_remember(pack_link_memory *memory, const chunk_list *list)
{
    fingerprint_settle(&memory->marks, list, &memory->fresh_marks);
}

void pack_link_forget(pack_link_memory *memory)
{
    fingerprint_free(&memory->marks);
    fingerprint_free(&memory->fresh_marks);
    free(memory->proofs.items);
    *memory = (pack_link_memory){0};
}

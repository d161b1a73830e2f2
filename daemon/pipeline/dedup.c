/* Each pack of the base is a candidate, and passes three tests before it is linked:
 *
 *     fingerprints (this thread) -> hashes of the slot's bytes (encode pool)
 *     -> read back from the disk, unless that was done lately (I/O pool) -> link, and sync
 *
 * A candidate that fails any of them is written like other data. Only these fail the save: no
 * memory, a link that cannot be synced, and a doubtful link that cannot be removed. A pack that
 * reads back wrong also gives a warning, since earlier checkpoints may share it. A filesystem that
 * refuses links is not asked again for an hour. */
#include "daemon/pipeline/dedup.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/simd/kernels.h"
#include "common/format/names.h"
#include "common/format/required_file.h"
#include "common/store/posix.h"
#include "common/util/clock.h"
#include "daemon/os/log.h"
#include "daemon/pipeline/base_index.h"

/* Less is not worth a file of its own, nor the sharing of damage. */
#ifndef DEDUP_MIN_BYTES
#define DEDUP_MIN_BYTES (64 * KIB)
#endif

enum { REFUSAL_MS = 3600000 };

static_assert(CHUNK_BYTES % STORE_UNCACHED_ALIGNMENT == 0, "packs are read back by the chunk");

/* A pack of the base. While its task runs, that owns it and the list's entries for its chunks. */
typedef struct candidate {
    pool_task task;
    struct linker *owner;
    uint32_t number;
    bool is_viable;
    verified_pack verified;
} candidate;

typedef struct linker {
    const dedup_input *input;
    dedup_history *history;
    chunk_list *list;
    base_index base;
    candidate *candidates; /* by pack */
    struct stat model;     /* of input->model_name */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t task_ended;
    unsigned running;
    size_t damaged_count;
    ckptd_error first_damage;
} linker;

static void end_task(linker *self, const ckptd_error *damage)
{
    pthread_mutex_lock(&self->mutex);
    if (damage != NULL && self->damaged_count++ == 0) {
        self->first_damage = *damage;
    }
    assert(self->running > 0);
    self->running--;
    pthread_cond_signal(&self->task_ended);
    pthread_mutex_unlock(&self->mutex);
}

/* Waits until fewer than `limit` tasks run, and then counts `starting` more. */
static void await_tasks(linker *self, unsigned limit, unsigned starting)
{
    pthread_mutex_lock(&self->mutex);
    while (self->running >= limit) {
        pthread_cond_wait(&self->task_ended, &self->mutex);
    }
    self->running += starting;
    pthread_mutex_unlock(&self->mutex);
    heartbeat_send(self->input->alive);
}

/* Runs a test on each viable candidate, `width` at a time, so that other runs get their turns. */
static void test_candidates(linker *self, pool *where, unsigned width,
                            void (*test)(pool_task *, unsigned))
{
    assert(width > 0);
    for (size_t i = 0; i < self->base.packs.count; i++) {
        if (self->candidates[i].is_viable) {
            await_tasks(self, width, 1);
            self->candidates[i].task.run = test;
            pool_submit(where, &self->candidates[i].task);
        }
    }
    await_tasks(self, 1, 0);
}

/* With no fingerprints to go by, as after a restart, any pack may be unchanged. */
static bool may_be_unchanged(const linker *self, const base_index_pack *pack)
{
    if (pack->cannot_link || pack->raw_bytes < DEDUP_MIN_BYTES) {
        return false;
    }
    if (self->history->last.items == NULL) {
        return true;
    }
    for (size_t at = pack->first; at != BASE_INDEX_END; at = self->base.next[at]) {
        if (self->list->all.items[at].group != GROUP_STABLE) {
            return false;
        }
    }
    return true;
}

/* Once the pack is out of the question, it goes on only with the stable chunks: one that has
 * changed would keep the new pack from being linked the next time. */
static void compare_with_slot(pool_task *task, unsigned worker)
{
    candidate *pack = CONTAINER_OF(task, candidate, task);
    linker *self = pack->owner;
    const table *layout = self->list->layout;
    const base_index_pack *source = &self->base.packs.items[pack->number];
    pack->is_viable = may_be_unchanged(self, source);
    for (size_t at = source->first; at != BASE_INDEX_END; at = self->base.next[at]) {
        chunk_desc *chunk = &self->list->all.items[at];
        assert(chunk->has_base && chunk->place.pack == pack->number);
        if (!pack->is_viable && chunk->group != GROUP_STABLE) {
            continue;
        }
        const char *raw = chunk_list_bytes(layout, chunk, self->input->slot, 0, chunk->raw_bytes,
                                           self->input->encoders->scratches[worker]);
        chunk->has_changed = !hash_equal(hash_bytes(raw, chunk->raw_bytes), chunk->place.hash);
        pack->is_viable &= !chunk->has_changed;
        /* The flag was its tensor's, whose NaN may have been in a chunk that has changed. */
        if (chunk->has_nan) {
            chunk->has_nan = kernels_best()->has_nan(layout->tensors[chunk->tensor].dtype, raw,
                                                     chunk->raw_bytes);
        }
    }
    end_task(self, NULL);
}

static int compare_verified(const void *left, const void *right)
{
    return memcmp(left, right, offsetof(verified_pack, checked_ms));
}

/* NULL unless that very file was read back lately. */
static const verified_pack *find_verified(const linker *self, const verified_pack *now)
{
    const dedup_history *history = self->history;
    if (history->verified.count == 0) {
        return NULL;
    }
    const verified_pack *known = bsearch(now, history->verified.items, history->verified.count,
                                         sizeof *known, compare_verified);
    if (known == NULL ||
        now->checked_ms - known->checked_ms >= self->input->encoders->link_check_ms) {
        return NULL;
    }
    return known;
}

static void send_heartbeat(void *alive)
{
    heartbeat_send(alive);
}

static ckptd_code verify_pack(const linker *self, candidate *pack, ckptd_error *error)
{
    const dedup_input *input = self->input;
    const file_record *record = &self->base.packs.items[pack->number].record;
    const short_name name = name_pack(input->rank, pack->number);
    struct stat status;
    TRY(folder_stat(&self->base.checkpoint, name.text, &status, error));
    if (status.st_mode != self->model.st_mode || status.st_uid != self->model.st_uid ||
        status.st_gid != self->model.st_gid) {
        return error_set(error, CKPTD_ERR_MISMATCH, "a link would have another mode or owner");
    }
    pack->verified = (verified_pack){.inode = status.st_ino,
                                     .modified_ns = (uint64_t)status.st_mtim.tv_sec * NS_PER_S +
                                                    (uint64_t)status.st_mtim.tv_nsec,
                                     .hash = record->hash,
                                     .checked_ms = clock_ms()};
    const verified_pack *known = find_verified(self, &pack->verified);
    if (known != NULL && (uint64_t)status.st_size == record->size_bytes) {
        pack->verified = *known;
        return CKPTD_OK;
    }
    file_pass pass = {.read_bytes = CHUNK_BYTES,
                      .bypasses_cache = true,
                      .on_read = send_heartbeat,
                      .context = input->alive};
    TRY(encode_pool_borrow_buffer(input->encoders, &pass.buffer, error));
    const ckptd_code code =
        required_file_check(posix_store(&self->base.checkpoint), name.text, record, &pass, error);
    encode_pool_give_back_buffer(input->encoders, pass.buffer);
    return code;
}

static void read_back(pool_task *task, unsigned worker)
{
    (void)worker;
    candidate *pack = CONTAINER_OF(task, candidate, task);
    ckptd_error error;
    const ckptd_code code = verify_pack(pack->owner, pack, &error);
    pack->is_viable = code == CKPTD_OK;
    end_task(pack->owner, code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_IO ? &error : NULL);
}

static void warn_of_damage(const linker *self)
{
    ckptd_error *warning = self->input->warning;
    *warning = self->first_damage;
    if (self->damaged_count > 1) {
        error_format_suffix(warning, " (and so for %zu more packs)", self->damaged_count - 1);
    }
    error_format_suffix(warning,
                        ". Step %lld gets a fresh copy from memory, but earlier checkpoints may "
                        "share the file: see `ckptctl verify %s`",
                        (long long)self->input->step, self->input->run->path);
}

static ckptd_code link_pack(const linker *self, const candidate *pack, ckptd_error *error)
{
    const dedup_input *input = self->input;
    chunk_list *list = self->list;
    assert(list->packs.count == list->linked_packs);
    const base_index_pack *source = &self->base.packs.items[pack->number];
    const uint32_t own_number = (uint32_t)list->packs.count;
    const short_name name = name_pack(input->rank, own_number);
    const int number = folder_hard_link(
        &self->base.checkpoint, name_pack(input->rank, pack->number).text, input->save, name.text);
    if (folder_lacks_hard_links(number)) {
        self->history->refused_until_ms = clock_ms() + REFUSAL_MS;
        ckptd_error cause;
        error_format_errno(&cause, number, "%s takes no hard links", input->run->path);
        log_line(LOG_LEVEL_INFO, "%s; unchanged data is written again", cause.message);
    }
    struct stat status;
    if (number != 0 || folder_stat(input->save, name.text, &status, error) != CKPTD_OK ||
        status.st_ino != pack->verified.inode) {
        return folder_remove(input->save, name.text, error); /* NFS may have made it after all */
    }
    if (!array_push(&list->packs, source->record) ||
        !array_push(&self->history->verified, pack->verified)) {
        return error_no_memory(error);
    }
    list->linked_packs++;
    for (size_t at = source->first; at != BASE_INDEX_END; at = self->base.next[at]) {
        list->all.items[at].place.pack = own_number;
        chunk_list_regroup(list, &list->all.items[at], GROUP_LINKED);
    }
    atomic_fetch_add(input->done_bytes, source->raw_bytes);
    return CKPTD_OK;
}

/* The count of a file's names is its own to sync, and so are the bytes of a checkpoint that someone
 * copied into the run. The names are synced with the folder. */
static ckptd_code sync_link(const linker *self, uint32_t number, ckptd_error *error)
{
    const dedup_input *input = self->input;
    file linked;
    uint64_t size_bytes = 0;
    TRY(file_open(input->save, name_pack(input->rank, number).text, &linked, &size_bytes, error));
    if (size_bytes != self->list->packs.items[number].size_bytes) {
        file_close(&linked);
        return error_set(error, CKPTD_ERR_DAMAGED, "%s/%s changed its size while it was linked",
                         input->save->path, linked.name);
    }
    TRY(file_finish(&linked, error));
    heartbeat_send(input->alive);
    return CKPTD_OK;
}

static ckptd_code link_viable(const linker *self, ckptd_error *error)
{
    dedup_history *history = self->history;
    history->verified.count = 0;
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < self->base.packs.count; i++) {
        if (self->candidates[i].is_viable && clock_ms() >= history->refused_until_ms) {
            code = link_pack(self, &self->candidates[i], error);
        }
    }
    if (history->verified.count > 1) {
        qsort(history->verified.items, history->verified.count, sizeof(verified_pack),
              compare_verified);
    }
    TRY(code);
    for (size_t i = 0; i < self->list->linked_packs; i++) {
        TRY(sync_link(self, (uint32_t)i, error));
    }
    return CKPTD_OK;
}

static ckptd_code link_from_base(linker *self, ckptd_error *error)
{
    encode_pool *encoders = self->input->encoders;
    self->candidates = calloc(self->base.packs.count + 1, sizeof *self->candidates);
    if (self->candidates == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < self->base.packs.count; i++) {
        self->candidates[i] = (candidate){.owner = self, .number = (uint32_t)i, .is_viable = true};
    }
    pthread_mutex_init(&self->mutex, NULL);
    pthread_cond_init(&self->task_ended, NULL);
    test_candidates(self, encoders->workers, encoders->worker_count + 1, compare_with_slot);
    const unsigned buffers = encode_pool_take_buffers(encoders, encoders->io_threads);
    test_candidates(self, self->input->io, buffers, read_back);
    encode_pool_return_buffers(encoders, buffers);
    pthread_cond_destroy(&self->task_ended);
    pthread_mutex_destroy(&self->mutex);

    if (self->damaged_count > 0) {
        warn_of_damage(self);
    }
    const ckptd_code code = link_viable(self, error);
    free(self->candidates);
    return code;
}

static bool enough_looks_same(const dedup_history *history, const chunk_list *list)
{
    uint64_t same_bytes = 0;
    for (size_t i = 0; i < list->all.count; i++) {
        if (list->all.items[i].looks_same || history->last.items == NULL) {
            same_bytes += list->all.items[i].raw_bytes;
        }
    }
    return same_bytes >= DEDUP_MIN_BYTES;
}

static void group_the_rest(chunk_list *list)
{
    for (size_t i = 0; i < list->all.count; i++) {
        chunk_desc *chunk = &list->all.items[i];
        if (chunk->has_changed) {
            assert(chunk->group != GROUP_LINKED);
            chunk_list_regroup(list, chunk, GROUP_VOLATILE);
        }
    }
    if (list->group_bytes[GROUP_STABLE] >= DEDUP_MIN_BYTES) {
        return;
    }
    for (size_t i = 0; i < list->all.count; i++) {
        if (list->all.items[i].group == GROUP_STABLE) {
            chunk_list_regroup(list, &list->all.items[i], GROUP_VOLATILE);
        }
    }
}

ckptd_code dedup_link_unchanged(dedup_history *history, const dedup_input *input, chunk_list *list,
                                ckptd_error *error)
{
    assert(list->packs.count == 0);
    fingerprint_free(&history->current);
    if (!input->encoders->links || clock_ms() < history->refused_until_ms) {
        return CKPTD_OK;
    }
    if (history->reverify_generation != input->reverify_generation) {
        history->reverify_generation = input->reverify_generation;
        history->verified.count = 0;
    }
    TRY(chunk_list_cut(list, SIZE_MAX, error));
    TRY(fingerprint_take(&history->last, list, input->slot, &history->current, error));

    linker self = {.input = input, .history = history, .list = list, .base.checkpoint.fd = -1};
    ckptd_code code = CKPTD_OK;
    ckptd_error ignored;
    if (enough_looks_same(history, list) &&
        folder_stat(input->save, input->model_name, &self.model, &ignored) == CKPTD_OK &&
        base_index_load(input->run, input->checkpoints, input->rank, input->codec, list, &self.base,
                        &ignored) == CKPTD_OK) {
        code = link_from_base(&self, error);
    }
    base_index_free(&self.base);
    group_the_rest(list);
    return code;
}

void dedup_skip(dedup_history *history)
{
    fingerprint_free(&history->current);
}

void dedup_remember(dedup_history *history, const chunk_list *list)
{
    fingerprint_settle(&history->last, list, &history->current);
}

void dedup_history_free(dedup_history *history)
{
    fingerprint_free(&history->last);
    fingerprint_free(&history->current);
    free(history->verified.items);
    *history = (dedup_history){0};
}

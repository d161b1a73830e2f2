/* Each pack of the base is a candidate, and passes three tests before it is reused:
 *
 *     fingerprints (this thread) -> hashes of the slot's bytes (encode pool)
 *     -> its copies are read back, unless that was done lately (I/O pool)
 *     -> link a sound copy that the witness does not have, or else make one; and sync
 *
 * A candidate that fails any of them is written like other data. Only these fail the save: no
 * memory, a link that cannot be synced, and a doubtful file that cannot be removed. A copy that
 * reads back wrong is recorded in the run, and gives a warning. A filesystem that refuses links is
 * not asked again for an hour. */
#include "daemon/pipeline/dedup.h"

#include <assert.h>
#include <stdlib.h>
#include <time.h>

#include "common/codec/simd/kernels.h"
#include "common/format/names.h"
#include "common/repo/integrity/twins.h"
#include "common/util/clock.h"
#include "daemon/os/log.h"
#include "daemon/pipeline/spare_packs.h"

/* Less is not worth a file of its own, nor the sharing of damage. */
#ifndef DEDUP_MIN_BYTES
#define DEDUP_MIN_BYTES (64 * KIB)
#endif

enum { REFUSAL_MS = 3600000 };

/* A pack of the base. While its task runs, that owns it and the list's entries for its chunks. */
typedef struct candidate {
    pool_task task;
    struct linker *owner;
    uint32_t number;
    bool is_viable;
    pack_copies copies;
    ckptd_code verdicts[2]; /* of reading each back */
    verified_pack verified[2];
} candidate;

typedef struct linker {
    const dedup_input *input;
    dedup_history *history;
    chunk_list *list;
    base_index base;
    pack_sources sources;
    candidate *candidates; /* by pack */
    struct stat model;     /* of input->model_name */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t task_ended;
    unsigned running;
    size_t damaged_count;
    ckptd_error first_damage;
} linker;

static void end_task(linker *self)
{
    pthread_mutex_lock(&self->mutex);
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
    end_task(self);
}

static bool is_fault(ckptd_code verdict)
{
    return verdict == CKPTD_ERR_DAMAGED || verdict == CKPTD_ERR_IO;
}

static void note_damage(linker *self, const ckptd_error *damage)
{
    pthread_mutex_lock(&self->mutex);
    if (self->damaged_count++ == 0) {
        self->first_damage = *damage;
    }
    pthread_mutex_unlock(&self->mutex);
}

static const file_record *record_of(const linker *self, const candidate *pack)
{
    return &self->base.packs.items[pack->number].record;
}

static void read_back(pool_task *task, unsigned worker)
{
    (void)worker;
    candidate *pack = CONTAINER_OF(task, candidate, task);
    linker *self = pack->owner;
    const read_back_input asked = {self->input->encoders, &self->history->verified, &self->model,
                                   self->history->began_s, self->input->alive};
    for (size_t i = 0; i < pack->copies.count; i++) {
        const pack_source *source = &pack->copies.items[i];
        ckptd_error error;
        ckptd_code code =
            read_back_pack(&asked, source, record_of(self, pack), &pack->verified[i], &error);
        if (is_fault(code) && source->item != NULL) {
            catalog_item *item = source->item;
            pthread_mutex_lock(&self->mutex); /* another rank may be pruning it */
            code = catalog_item_explain(self->input->run, item, source->home, &error);
            pthread_mutex_unlock(&self->mutex);
        }
        if (is_fault(code)) {
            note_damage(self, &error);
            pack->copies.has_lost_one = true;
        }
        pack->verdicts[i] = code;
    }
    end_task(self);
}

static void report_damage(const linker *self)
{
    const dedup_input *input = self->input;
    for (size_t i = 0; i < self->base.packs.count; i++) {
        const candidate *pack = &self->candidates[i];
        for (size_t k = 0; k < pack->copies.count; k++) {
            const pack_source *source = &pack->copies.items[k];
            if (is_fault(pack->verdicts[k]) && source->item != NULL) {
                damage_record(input->run, input->checkpoints, source->item, source->name.text);
            }
        }
    }
    ckptd_error *warning = input->warning;
    *warning = self->first_damage;
    if (self->damaged_count > 1) {
        error_format_suffix(warning, " (and so for %zu more packs)", self->damaged_count - 1);
    }
    error_format_suffix(warning,
                        ". Step %lld gets a fresh copy, but earlier checkpoints may share the "
                        "file: see `ckptctl verify --repair %s`",
                        (long long)input->meta->step, input->run->path);
}

/* NULL if no copy is sound. */
static const pack_source *find_sound(const candidate *pack, bool is_for_link)
{
    for (size_t i = 0; i < pack->copies.count; i++) {
        if (pack->verdicts[i] == CKPTD_OK && !(is_for_link && pack->copies.items[i].is_witnessed)) {
            return &pack->copies.items[i];
        }
    }
    return NULL;
}

/* The last sound copy is not linked once another is lost: all sound checkpoints may have it. */
static const pack_source *choose_link(const linker *self, const candidate *pack)
{
    const bool has_two =
        pack->copies.count == 2 && pack->verdicts[0] == CKPTD_OK && pack->verdicts[1] == CKPTD_OK;
    if (pack->copies.has_lost_one && !has_two && self->sources.witness != NULL) {
        return NULL;
    }
    return find_sound(pack, true);
}

static short_name next_pack_name(const linker *self)
{
    return name_pack(self->input->rank, (uint32_t)self->list->packs.count);
}

/* The file of that name has become the save's next pack. */
static ckptd_code adopt(const linker *self, const candidate *pack, ckptd_error *error)
{
    chunk_list *list = self->list;
    const base_index_pack *source = &self->base.packs.items[pack->number];
    for (size_t at = source->first; at != BASE_INDEX_END; at = self->base.next[at]) {
        list->all.items[at].place.pack = (uint32_t)list->packs.count;
        chunk_list_regroup(list, &list->all.items[at], GROUP_LINKED);
    }
    atomic_fetch_add(self->input->done_bytes, source->raw_bytes);
    return array_push(&list->packs, source->record) ? CKPTD_OK : error_no_memory(error);
}

static ckptd_code link_pack(const linker *self, const candidate *pack, const pack_source *source,
                            ckptd_error *error)
{
    const dedup_input *input = self->input;
    assert(self->list->packs.count == self->list->linked_packs);
    const short_name name = next_pack_name(self);
    const int number = folder_hard_link(source->home, source->name.text, input->save, name.text);
    if (folder_lacks_hard_links(number)) {
        self->history->refused_until_ms = clock_ms() + REFUSAL_MS;
        ckptd_error cause;
        error_format_errno(&cause, number, "%s takes no hard links", input->run->path);
        log_line(LOG_LEVEL_INFO, "%s; unchanged data is written again", cause.message);
    }
    struct stat status;
    if (number != 0 || folder_stat(input->save, name.text, &status, error) != CKPTD_OK ||
        status.st_ino != source->inode ||
        (source->item != NULL && catalog_item_was_replaced(source->item, source->home))) {
        return folder_remove(input->save, name.text, error); /* NFS may have made it after all */
    }
    self->list->linked_packs++;
    return adopt(self, pack, error);
}

static void pace_copy(void *context, size_t size_bytes)
{
    const dedup_input *input = ((const linker *)context)->input;
    rate_limit_await(&input->encoders->writing, size_bytes, input->alive);
    heartbeat_send(input->alive);
}

/* Encoding the slot again could cut the packs elsewhere, and only a file with the same bytes can
 * stand in for the first. */
static ckptd_code copy_pack(linker *self, const candidate *pack, const pack_source *source,
                            ckptd_error *error)
{
    const folder *save = self->input->save;
    const short_name name = next_pack_name(self);
    file copy;
    TRY(file_create(save, name.text, true, &copy, error));
    if (twins_copy(source->home, source->name.text, record_of(self, pack), &copy, pace_copy, self,
                   error) != CKPTD_OK) {
        return folder_remove(save, name.text, error);
    }
    return adopt(self, pack, error);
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

static ckptd_code link_and_copy(linker *self, ckptd_error *error)
{
    for (size_t i = 0; i < self->base.packs.count; i++) {
        const pack_source *source = choose_link(self, &self->candidates[i]);
        if (source != NULL && clock_ms() >= self->history->refused_until_ms) {
            TRY(link_pack(self, &self->candidates[i], source, error));
        }
    }
    for (size_t i = 0; i < self->list->linked_packs; i++) {
        TRY(sync_link(self, (uint32_t)i, error));
    }
    for (size_t i = 0; i < self->base.packs.count; i++) {
        const candidate *pack = &self->candidates[i];
        if (choose_link(self, pack) == NULL && find_sound(pack, false) != NULL) {
            TRY(copy_pack(self, pack, find_sound(pack, false), error));
        }
    }
    return CKPTD_OK;
}

static ckptd_code remember_verified(const linker *self, ckptd_error *error)
{
    verified_packs *verified = &self->history->verified;
    verified->count = 0;
    for (size_t i = 0; i < self->base.packs.count; i++) {
        const candidate *pack = &self->candidates[i];
        for (size_t k = 0; k < pack->copies.count; k++) {
            if (pack->verdicts[k] == CKPTD_OK && !array_push(verified, pack->verified[k])) {
                verified->count = 0;
                return error_no_memory(error);
            }
        }
    }
    read_back_sort(verified);
    return CKPTD_OK;
}

/* The old spares have been linked into the save, if they were needed. */
static void replace_spares(const linker *self)
{
    const dedup_input *input = self->input;
    self->history->has_spares = self->sources.spares.fd >= 0;
    dedup_drop_spares(self->history, input->epoch, input->rank);
    for (size_t i = 0; self->sources.needs_spares && i < self->base.packs.count; i++) {
        const candidate *pack = &self->candidates[i];
        const pack_source *source = find_sound(pack, false);
        if (source != NULL && source->is_witnessed) {
            spare_packs_add(input->epoch, input->rank, source->home, source->name.text,
                            record_of(self, pack));
            self->history->has_spares = true;
        }
    }
}

static void find_copies(linker *self)
{
    const dedup_input *input = self->input;
    ckptd_error ignored;
    const bool is_open =
        pack_sources_open(&self->sources, input->run, input->checkpoints, input->epoch, input->rank,
                          input->meta, self->base.item, &ignored) == CKPTD_OK;
    for (size_t i = 0; is_open && i < self->base.packs.count; i++) {
        candidate *pack = &self->candidates[i];
        if (pack->is_viable) {
            pack->copies = pack_sources_find(&self->sources, record_of(self, pack));
        }
    }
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
    find_copies(self);
    const unsigned buffers = encode_pool_take_buffers(encoders, encoders->io_threads);
    test_candidates(self, self->input->io, buffers, read_back);
    encode_pool_return_buffers(encoders, buffers);
    pthread_cond_destroy(&self->task_ended);
    pthread_mutex_destroy(&self->mutex);

    if (self->damaged_count > 0) {
        report_damage(self);
    }
    ckptd_code code = remember_verified(self, error);
    if (code == CKPTD_OK) {
        code = link_and_copy(self, error);
    }
    if (code == CKPTD_OK) {
        replace_spares(self);
    }
    pack_sources_close(&self->sources);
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
    if (history->began_s == 0) {
        history->began_s = time(NULL);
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
    } else {
        dedup_drop_spares(history, input->epoch, input->rank);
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

void dedup_drop_spares(dedup_history *history, const folder *epoch, uint32_t rank)
{
    if (history->has_spares) {
        spare_packs_drop(epoch, rank);
        history->has_spares = false;
    }
}

void dedup_history_free(dedup_history *history)
{
    fingerprint_free(&history->last);
    fingerprint_free(&history->current);
    free(history->verified.items);
    *history = (dedup_history){0};
}

#include "daemon/session/job_runner.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>

#include "common/fs/lockfile.h"
#include "common/repo/label.h"
#include "common/repo/missing_ranks.h"
#include "common/repo/rendezvous.h"
#include "common/repo/retention.h"
#include "common/repo/trash.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/pages.h"
#include "common/util/text.h"
#include "daemon/os/log.h"
#include "daemon/pipeline/part_writer.h"

/* How long a dead trainer's save keeps the next job out while it only awaits others. */
enum { ORPHAN_PATIENCE_MS = 2000 };

static short_name epoch_path(const disk *self)
{
    return name_epoch_path(self->epoch_number, false);
}

static ckptd_code open_epoch(disk *self, ckptd_error *error)
{
    if (self->io == NULL) {
        TRY(pool_create("ckptd-io", self->shared->io_threads, false, &self->io, error));
    }
    if (self->epoch.fd >= 0) {
        return CKPTD_OK;
    }
    TRY(folder_open_in(&self->run, epoch_path(self).text, &self->epoch, error));
    struct stat status;
    if (folder_stat(&self->epoch, "", &status, error) != CKPTD_OK) {
        folder_close(&self->epoch);
        return error_code(error);
    }
    /* The client made this folder, so its mode shows the client's umask. */
    self->epoch.mode = status.st_mode & 0777;
    if (self->ranks > 1) {
        missing_ranks_retract(&self->epoch, self->rank);
    }
    return CKPTD_OK;
}

static bool is_same_writer(const disk *self, uint64_t epoch_number, const token *writer)
{
    return epoch_number == self->epoch_number && strcmp(writer->text, self->writer.text) == 0;
}

/* Answers for a save that an earlier daemon, or an earlier message, has already dealt with. */
static ckptd_code acknowledge_again(const disk *self, save *work, ckptd_error *error)
{
    bool found = false;
    TRY(commit_find(&self->run, &work->meta, &found, &work->result, error));
    return found ? folder_sync(&self->run, error)
                 : error_set(error, CKPTD_ERR_DAEMON,
                             "it was sent again after it had failed or been overtaken by a later "
                             "save, and is not in %s",
                             self->run.path);
}

static ckptd_code write_part(disk *self, save *work, const folder *target, const table *layout,
                             const char *slot, ckptd_error *error)
{
    const part_writer_input input = {.shared = self->shared,
                                     .io = self->io,
                                     .run = &self->run,
                                     .save = target,
                                     .history = &self->reusable,
                                     .rank = self->rank,
                                     .meta = &work->meta,
                                     .codec = work->codec,
                                     .reverify_generation = work->doubts,
                                     .layout = layout,
                                     .slot = slot,
                                     .window = &work->data,
                                     .files = work->files,
                                     .file_count = work->file_count,
                                     .done_bytes = &work->done_bytes,
                                     .heartbeats = &work->beats,
                                     .warning = &work->warning};
    return part_writer_write(&input, error);
}

static ckptd_code save_table(disk *self, save *work, const folder *target, const table *layout,
                             const char *slot, ckptd_error *error)
{
    const uint64_t ring_bytes = work->data.ring_bytes;
    const uint64_t read_bytes = ring_bytes > 0 ? ring_bytes : layout->raw_bytes;
    if (read_bytes > work->slot.filled_bytes + MESSAGE_FREE_SLOT_BYTES) {
        return error_set(error, CKPTD_ERR_PROTOCOL,
                         "the table lists %s, but only %s of the slot were ever written",
                         text_size(read_bytes).text, text_size(work->slot.filled_bytes).text);
    }
    atomic_store(&work->total_bytes, layout->raw_bytes);
    const char *next_file = slot + work->table_offset + work->table_bytes;
    for (size_t i = 0; i < work->file_count; i++) {
        work->files[i].data = next_file;
        next_file += work->files[i].size_bytes;
    }
    if (ring_bytes == 0) {
        return write_part(self, work, target, layout, slot, error);
    }
    char *ring = pages_map_ring(work->slot.fd, ring_bytes);
    if (ring == NULL) {
        return error_errno(error, errno, "mapping the slot's ring");
    }
    const ckptd_code code = write_part(self, work, target, layout, ring, error);
    munmap(ring, 2 * ring_bytes);
    return code;
}

static ckptd_code save_slot(disk *self, save *work, const folder *target, ckptd_error *error)
{
    slot_map_view *view = &self->views[work->slot_number];
    TRY(slot_map_view_map(view, &work->slot, error));
    table layout;
    ckptd_code code = slot_table_read(view->bytes + work->table_offset, work->table_bytes,
                                      work->data.data_bytes, work->meta.ranks, &layout, error);
    if (code == CKPTD_OK) {
        code = save_table(self, work, target, &layout, view->bytes, error);
    }
    slot_table_free(&layout);
    if (work->slot_outgrown) {
        slot_map_view_drop(view);
    }
    return code;
}

static ckptd_code save_alone(disk *self, save *work, ckptd_error *error)
{
    catalog_head tip;
    TRY(catalog_find_head(&self->run, &tip, error));
    if (work->repeated ||
        (is_same_writer(self, tip.epoch, &tip.writer) && tip.sequence >= work->meta.sequence)) {
        return acknowledge_again(self, work, error);
    }
    const short_name name = meta_folder_name(&work->meta);
    TRY(commit_discard(&self->run, epoch_path(self).text, name.text, error)); /* a dead daemon's */
    folder pending;
    ckptd_code code = folder_make_in(&self->epoch, name.text, &pending, NULL, error);
    if (code == CKPTD_OK) {
        code = save_slot(self, work, &pending, error);
    }
    if (code == CKPTD_OK) {
        code = commit_save(&self->run, epoch_path(self).text, name.text, &pending, &work->result,
                           error);
    }
    folder_close(&pending);
    if (code != CKPTD_OK) {
        ckptd_error ignored;
        commit_discard(&self->run, epoch_path(self).text, name.text, &ignored);
    }
    return code;
}

typedef struct waiting {
    disk *storage;
    save *work;
    uint64_t began_ms;
} waiting;

static void retake_lock(disk *self)
{
    if (self->lock_released) {
        ckptd_error ignored; /* only opening can fail, and the file is open */
        lockfile_share(&self->epoch, NAME_EPOCH_LOCK, &self->live_fd, &ignored);
        self->lock_released = false;
    }
}

/* If a node died with the trainers, its part never comes, and the next job need not wait to hear
 * that: it commits the save itself if it is complete after all. A trainer that had only lost its
 * connection shares the lock, and needs it back. */
static void on_waiting(void *context)
{
    const waiting *state = context;
    atomic_fetch_add(&state->work->beats, 1);
    if (!atomic_load(&state->work->is_orphan)) {
        retake_lock(state->storage);
    } else if (clock_ms() - state->began_ms >= ORPHAN_PATIENCE_MS) {
        lockfile_release(state->storage->live_fd);
        state->storage->lock_released = true;
    }
}

static ckptd_code save_together(disk *self, save *work, ckptd_error *error)
{
    const short_name path = epoch_path(self);
    waiting state = {self, work, 0};
    const rendezvous place = {&self->run, &self->epoch,     path.text,  &work->meta,
                              self->rank, work->timeout_ms, on_waiting, &state};
    folder pending = FOLDER_CLOSED;
    /* With no slot, an earlier daemon wrote the part. */
    ckptd_code code = work->slot.fd < 0 ? CKPTD_OK : rendezvous_enter(&place, &pending, error);
    if (code == CKPTD_OK && pending.fd >= 0) {
        code = work->repeated ? error_set(error, CKPTD_ERR_DAEMON,
                                          "this rank's part is gone, and cannot be written again")
                              : save_slot(self, work, &pending, error);
    }
    folder_close(&pending);
    if (code != CKPTD_OK) {
        return rendezvous_fail(&place, &work->result, error);
    }
    self->highest_step =
        work->meta.step > self->highest_step ? work->meta.step : self->highest_step;
    atomic_store(&work->part_written, true);
    work->data.on_consumed(work->data.context);
    state.began_ms = clock_ms();
    code = rendezvous_conclude(&place, &work->result, error);
    retake_lock(self);
    return code;
}

static ckptd_code make_durable(disk *self, save *work, ckptd_error *error)
{
    TRY(open_epoch(self, error));
    TRY(self->ranks == 1 ? save_alone(self, work, error) : save_together(self, work, error));
    return work->meta.label_count == 0 || self->rank != 0 ||
                   label_publish(&self->run, epoch_path(self).text, error) == CKPTD_OK
               ? CKPTD_OK
               : error_suffix(error, " (the checkpoint itself is durable)");
}

static ckptd_code remove_asked(disk *self, const save *work, ckptd_error *error)
{
    if (work->cancelled) {
        return error_set(error, CKPTD_ERR_INTERRUPTED, MESSAGE_CANCELLED);
    }
    /* Done again, it could take away what a later save has made since. */
    if (work->repeated) {
        return CKPTD_OK;
    }
    TRY(open_epoch(self, error));
    return removal_apply(&self->run, epoch_path(self).text, &work->to_remove, error);
}

/* Adds what the user can act on to a failure. */
static void explain(const disk *self, const save *work, ckptd_error *error)
{
    struct stat by_path;
    struct stat opened;
    struct statvfs space;
    ckptd_error probe;
    const ckptd_code found = folder_stat(&self->run, epoch_path(self).text, &by_path, &probe);
    const bool replaced = found == CKPTD_OK && self->epoch.fd >= 0 &&
                          folder_stat(&self->epoch, "", &opened, &probe) == CKPTD_OK &&
                          opened.st_ino != by_path.st_ino;
    if (found == CKPTD_ERR_NOT_FOUND || replaced) {
        error_format(error, CKPTD_ERR_FENCED,
                     "%s/%s is gone: a newer job took the run over, or the directory was deleted. "
                     "Open the run again to go on saving",
                     self->run.path, epoch_path(self).text);
    } else if (error->code == CKPTD_ERR_NO_SPACE && !work->is_removal &&
               fstatvfs(self->run.fd, &space) == 0) {
        error_format_suffix(error, " (needs up to %s, %s free)",
                            text_size(atomic_load(&work->total_bytes)).text,
                            text_size((uint64_t)space.f_bavail * space.f_frsize).text);
    }
    if (!work->is_removal) {
        error_format_prefix(error, "saving step %" PRId64, work->meta.step);
    } else if (work->to_remove.label != NULL) {
        error_format_prefix(error, "removing '%s'", work->to_remove.label);
    } else {
        error_format_prefix(error, "removing step %" PRId64, work->to_remove.step);
    }
}

static ckptd_code prune(const disk *self, const save *work, ckptd_error *error)
{
    catalog doomed;
    TRY(retention_choose(&self->run, &work->meta.retention, work->meta.lineage,
                         work->result.item.commit, &doomed, error));
    const ckptd_code code = trash_put(&self->run, epoch_path(self).text, &doomed, error);
    for (size_t i = 0; code == CKPTD_OK && i < doomed.count; i++) {
        log_line(LOG_LEVEL_INFO, "%s/%s is pruned", self->run.path,
                 catalog_name(doomed.items[i]).text);
    }
    catalog_free(&doomed);
    return code;
}

void job_runner_save(disk *self, save *work)
{
    ckptd_error error;
    if ((work->is_removal ? remove_asked(self, work, &error) : make_durable(self, work, &error)) !=
        CKPTD_OK) {
        explain(self, work, &error);
        work->failure = error;
    } else if (!work->is_removal && self->rank == 0 && prune(self, work, &error) != CKPTD_OK) {
        error_format_prefix(&error, "an old checkpoint could not be pruned");
        if (work->warning.code != CKPTD_OK) {
            error_format_prefix(&error, "%s. Also", work->warning.message);
        }
        work->warning = error;
    }
}

ckptd_code job_runner_tidy(disk *self, ckptd_error *error)
{
    const ckptd_code code = self->epoch.fd < 0 || self->rank != 0
                                ? CKPTD_OK
                                : trash_empty(&self->run, &self->epoch, error);
    /* If the epoch is gone, whoever fenced it has tidied up. */
    return code == CKPTD_OK || code == CKPTD_ERR_NOT_FOUND
               ? CKPTD_OK
               : error_prefix(error, "removing pruned checkpoints");
}

void job_runner_drop_slots(disk *self)
{
    for (size_t i = 0; i < COUNT_OF(self->views); i++) {
        slot_map_view_drop(&self->views[i]);
    }
}

void job_runner_close(disk *self, bool for_good)
{
    ckptd_error ignored;
    if (for_good && self->ranks > 1 && open_epoch(self, &ignored) == CKPTD_OK) {
        missing_ranks_declare(&self->epoch, self->rank, self->highest_step);
    }
    job_runner_drop_slots(self);
    dedup_history_free(&self->reusable);
    pool_free(self->io);
    self->io = NULL;
    folder_close(&self->epoch);
    forkguard_close(&self->run.fd);
    forkguard_close(&self->live_fd);
}

/* A save of one rank makes a folder in its epoch, writes its part there, and commits that by
 * renaming it into the run. With several ranks, each writes its part into a shared folder and then
 * awaits the commit; see common/repo/rendezvous.h. Rank 0 then gives the names. It prunes once
 * the save has been acknowledged. A capture's folder is made by the client, and filled by that and
 * by file jobs. Its commit has only the indexes to write before it goes the same way.
 *
 * How it fails:
 * - A save that fails before its commit leaves nothing behind. With several ranks it fails for all.
 * - A label that cannot be moved fails the save, though the checkpoint stays.
 * - A checkpoint that cannot be pruned is only a warning.
 * - If the epoch's folder is gone, a newer job has fenced this one, whatever the error was.
 * - A save that is sent again is never written again, since its slot may hold another by now. It
 *   succeeds if it is found in the run. */
#include "daemon/session/job_runner.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/fs/lockfile.h"
#include "common/repo/epoch.h"
#include "common/repo/integrity/damage.h"
#include "common/repo/integrity/twins.h"
#include "common/repo/missing_ranks.h"
#include "common/repo/rank_set.h"
#include "common/repo/recovery.h"
#include "common/repo/removal.h"
#include "common/repo/rendezvous.h"
#include "common/repo/retention.h"
#include "common/repo/trash.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/text.h"
#include "daemon/os/log.h"
#include "daemon/pipeline/capture_index.h"
#include "daemon/pipeline/capture_records.h"
#include "daemon/pipeline/part_writer.h"
#include "daemon/session/file_job.h"
#include "daemon/session/staged_data.h"

/* How long a dead trainer's save keeps the next job out while it only awaits others. */
enum { DEAD_TRAINER_LOCK_MS = 2000 };

void job_runner_init(job_runner *self, const open_request *opened, int run_fd, int live_fd,
                     encode_pool *encoders)
{
    *self = (job_runner){.id = {opened->epoch, opened->writer, opened->rank, opened->ranks},
                         .only_files = opened->only_files,
                         .encoders = encoders,
                         .live_fd = live_fd,
                         .makes_epoch = opened->makes_epoch,
                         .epoch.fd = -1,
                         .highest_step = (int64_t)opened->steps_below - 1};
    folder_adopt(run_fd, opened->path, &self->run);
}

static short_name epoch_path(const job_runner *self)
{
    return name_epoch_path(self->id.epoch, false);
}

static ckptd_code open_epoch(job_runner *self, ckptd_error *error)
{
    if (self->epoch.fd >= 0) {
        return CKPTD_OK;
    }
    if (self->makes_epoch) {
        TRY(epoch_make_postponed(&self->run, self->id.epoch, &self->id.writer, self->id.ranks,
                                 &self->live_fd, error));
        self->makes_epoch = false;
    }
    TRY(folder_open_in(&self->run, epoch_path(self).text, &self->epoch, error));
    struct stat status;
    if (folder_stat(&self->epoch, "", &status, error) != CKPTD_OK) {
        folder_close(&self->epoch);
        return error_code(error);
    }
    /* The client made this folder, so its mode shows the client's umask. */
    self->epoch.mode = status.st_mode & 0777;
    if (self->id.ranks > 1) {
        missing_ranks_retract(&self->epoch, self->id.rank);
    }
    return CKPTD_OK;
}

static ckptd_code write_packs(job_runner *self, job *work, const folder *target,
                              const staged_data *staged, ckptd_error *error)
{
    const save_request *save = &work->request.save;
    const part_writer_input input = {.shared = self->encoders,
                                     .io = self->io,
                                     .run = &self->run,
                                     .list = &self->list,
                                     .epoch = &self->epoch,
                                     .save = target,
                                     .history = &self->history,
                                     .rank = self->id.rank,
                                     .meta = &save->meta,
                                     .codec = save->codec,
                                     .layout = &staged->layout,
                                     .slot = staged->data,
                                     .window = &work->progress.window,
                                     .files = staged->files,
                                     .file_count = save->file_count,
                                     .done_bytes = &work->progress.done_bytes,
                                     .heartbeats = &work->progress.heartbeats,
                                     .warning = &work->result.warning};
    return part_writer_write(&input, error);
}

static ckptd_code write_file(job_runner *self, job *work, const staged_data *staged,
                             ckptd_error *error)
{
    stock_writer_input input = {.shared = self->encoders,
                                .io = self->io,
                                .meta = &work->request.save.meta,
                                .metadata = &staged->files[0],
                                .layout = &staged->layout,
                                .slot = staged->data,
                                .window = &work->progress.window,
                                .done_bytes = &work->progress.done_bytes,
                                .heartbeats = &work->progress.heartbeats};
    return file_job_run(work, &input, self->run.path, self->id.rank, error);
}

/* Writes what the job's slot holds: a save into `target`, or a file to its own place. */
static ckptd_code write_slot(job_runner *self, job *work, const folder *target, ckptd_error *error)
{
    assert(!work->request.repeated);
    if (self->io == NULL) {
        TRY(pool_create("ckptd-io", self->encoders->io_threads, false, &self->io, error));
    }
    slot_map_view *view = &self->views[work->request.save.slot];
    staged_data staged;
    ckptd_code code = staged_data_open(work, view, &staged, error);
    if (code == CKPTD_OK) {
        code = work->request.kind == JOB_FILE ? write_file(self, work, &staged, error)
                                              : write_packs(self, work, target, &staged, error);
    }
    staged_data_close(&staged);
    if (work->request.slot_outgrown) {
        slot_map_view_drop(view);
    }
    return code;
}

static ckptd_code save_file(job_runner *self, job *work, ckptd_error *error)
{
    const uint64_t sequence = work->request.sequence;
    if (work->request.repeated && !work->request.may_have_failed) {
        return CKPTD_OK;
    }
    if (work->request.repeated) {
        return error_set(error, CKPTD_ERR_DAEMON,
                         "it was sent again after it or a later file had failed");
    }
    if (write_slot(self, work, NULL, error) != CKPTD_OK) {
        error_format_prefix(error, "writing %s",
                            self->only_files ? work->request.save.file.shown
                                             : work->request.save.file.path);
        self->failed_file_sequence = sequence;
        return error_code(error);
    }
    return CKPTD_OK;
}

/* That this rank has written all of a capture. */
static ckptd_code check_captured(const job_runner *self, const job *work, const folder *capture,
                                 ckptd_error *error)
{
    const commit_request *asked = &work->request.save.commit;
    if (asked->give_up != NULL) {
        return error_set(error, CKPTD_ERR_INTERRUPTED, "the trainer gave it up: %s",
                         asked->give_up);
    }
    struct stat status;
    if (folder_stat(capture, name_index(self->id.rank).text, &status, error) == CKPTD_OK) {
        return CKPTD_OK; /* a daemon that died may have removed the records since */
    }
    const ckptd_code code = capture_records_check(capture, self->id.rank, asked->file_count, error);
    if (code != CKPTD_ERR_NOT_FOUND) {
        return code;
    }
    if (self->failed_file_sequence > self->commit_sequence) {
        *error = self->file_failure;
        return error_code(error);
    }
    return error_set(error, CKPTD_ERR_IO, MESSAGE_FILE_MISSING);
}

/* Writes this rank's part into `target`. That of a capture's rank 0 waits for the other ranks'. */
static ckptd_code write_part(job_runner *self, job *work, const folder *target, ckptd_error *error)
{
    if (work->request.kind == JOB_SAVE) {
        return write_slot(self, work, target, error);
    }
    TRY(check_captured(self, work, target, error));
    if (self->id.rank == 0 && self->id.ranks > 1) {
        return rank_set_mark_rank_0(target, error);
    }
    return capture_index_write(target, self->id.rank, &work->request.save.meta,
                               &work->progress.heartbeats, error);
}

static void add_warning(void *context, const char *message)
{
    ckptd_error *warning = context;
    if (warning->code == CKPTD_OK) {
        error_format(warning, CKPTD_ERR_INVALID, "%s", message);
    } else {
        error_format_suffix(warning, ". Also: %s", message);
    }
}

static void on_warning(void *context, const char *message)
{
    add_warning(&((job *)context)->result.warning, message);
}

static void on_copying(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)done_bytes;
    (void)total_bytes;
    atomic_fetch_add(&((job *)context)->progress.heartbeats, 1);
}

static ckptd_hooks hooks_of(job *work)
{
    return (ckptd_hooks){.warn = on_warning, .progress = on_copying, .user = work};
}

/* Opening the run has left every older job standing that might be alive. */
static ckptd_code take_over(job_runner *self, job *work, ckptd_error *error)
{
    if (self->id.rank == 0 && !self->has_taken_over) {
        const ckptd_hooks hooks = hooks_of(work);
        TRY(recovery_take_over(&self->run, &self->list, self->id.epoch, &hooks, error));
        self->has_taken_over = true;
    }
    return CKPTD_OK;
}

/* Answers for a save that an earlier daemon, or an earlier message, has already dealt with. */
static ckptd_code acknowledge_again(job_runner *self, job *work, ckptd_error *error)
{
    bool found = false;
    TRY(commit_find(&self->run, &self->list, &work->request.save.meta, &found, &work->result.commit,
                    error));
    if (!found) {
        return error_set(error, CKPTD_ERR_DAEMON,
                         "it was sent again after it had failed or been overtaken by a later "
                         "save, and is not in %s",
                         self->run.path);
    }
    return folder_sync(&self->run, error);
}

/* Whether the run has this writer's save of that sequence, or a later one. */
static bool is_overtaken(const job_runner *self, uint64_t sequence)
{
    for (size_t i = self->list.count; i-- > 0;) {
        const save_meta *meta = &self->list.items[i]->root.meta;
        if (meta->epoch == self->id.epoch && strcmp(meta->writer.text, self->id.writer.text) == 0) {
            return meta->sequence >= sequence;
        }
    }
    return false;
}

static ckptd_code save_alone(job_runner *self, job *work, ckptd_error *error)
{
    TRY(take_over(self, work, error));
    TRY(catalog_ensure(&self->run, &self->list, error));
    if (work->request.repeated || is_overtaken(self, work->request.sequence)) {
        return acknowledge_again(self, work, error);
    }
    const short_name path = epoch_path(self);
    const short_name name = meta_folder_name(&work->request.save.meta);
    if (work->request.kind == JOB_SAVE) {
        TRY(commit_discard(&self->run, path.text, name.text, error)); /* what a dead daemon left */
    }

    folder pending;
    ckptd_error ignored;
    if (folder_make_in(&self->epoch, name.text, &pending, NULL, error) != CKPTD_OK ||
        write_part(self, work, &pending, error) != CKPTD_OK ||
        commit_save(&self->run, &self->list, path.text, name.text, &pending, &work->result.commit,
                    error) != CKPTD_OK) {
        folder_close(&pending);
        commit_discard(&self->run, path.text, name.text, &ignored);
        return error_code(error);
    }
    folder_close(&pending);
    return CKPTD_OK;
}

typedef struct rank_wait {
    job_runner *runner;
    job_progress *progress;
    const save_meta *meta;
    uint64_t began_ms;
} rank_wait;

static ckptd_code index_capture(void *context, const folder *save, ckptd_error *error)
{
    const rank_wait *wait = context;
    return capture_index_write(save, 0, wait->meta, &wait->progress->heartbeats, error);
}

static void retake_lock(job_runner *self)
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
    const rank_wait *wait = context;
    atomic_fetch_add(&wait->progress->heartbeats, 1);
    if (!atomic_load(&wait->progress->trainer_gone)) {
        retake_lock(wait->runner);
    } else if (clock_ms() - wait->began_ms >= DEAD_TRAINER_LOCK_MS) {
        lockfile_release(wait->runner->live_fd);
        wait->runner->lock_released = true;
    }
}

/* Writes the part into the ranks' shared folder, unless it is there already. */
static ckptd_code contribute_part(job_runner *self, job *work, const rendezvous *place,
                                  ckptd_error *error)
{
    TRY(take_over(self, work, error));
    folder pending = FOLDER_CLOSED;
    ckptd_code code = rendezvous_enter(place, &pending, error);
    const bool is_missing = code == CKPTD_OK && pending.fd >= 0;
    if (is_missing && work->request.repeated && work->request.kind == JOB_SAVE) {
        code = error_set(error, CKPTD_ERR_DAEMON,
                         "this rank's part is gone, and cannot be written again");
    } else if (is_missing) {
        code = write_part(self, work, &pending, error);
    }
    folder_close(&pending);
    return code;
}

static ckptd_code save_together(job_runner *self, job *work, ckptd_error *error)
{
    const save_request *save = &work->request.save;
    const short_name path = epoch_path(self);
    rank_wait wait = {self, &work->progress, &save->meta, 0};
    const rendezvous place = {&self->run,
                              &self->list,
                              &self->epoch,
                              path.text,
                              &save->meta,
                              self->id.rank,
                              save->timeout_ms,
                              on_waiting,
                              save->meta.is_capture ? index_capture : NULL,
                              &wait};
    if (work->request.kind != JOB_AWAIT && contribute_part(self, work, &place, error) != CKPTD_OK) {
        return rendezvous_fail(&place, &work->result.commit, error);
    }
    if (save->meta.step > self->highest_step) {
        self->highest_step = save->meta.step;
    }
    atomic_store(&work->progress.part_stored, true);
    work->progress.window.on_consumed(work->progress.window.context);
    wait.began_ms = clock_ms();
    const ckptd_code code = rendezvous_conclude(&place, &work->result.commit, error);
    retake_lock(self);
    return code;
}

static ckptd_code give_names(job_runner *self, job *work, ckptd_error *error)
{
    const save_meta *meta = &work->request.save.meta;
    const ckptd_hooks hooks = hooks_of(work);
    const short_name path = epoch_path(self);
    const namer writer = {&self->run, &self->list, path.text, &hooks};
    if (naming_finish(&writer, meta->epoch, meta->sequence, error) != CKPTD_OK) {
        return error_suffix(error, " (the checkpoint itself is durable)");
    }
    ckptd_error ignored; /* neither of the following is worth this save */
    if (self->owes_names) {
        self->owes_names = naming_finish_all(&writer, meta->epoch, &ignored) != CKPTD_OK;
    }
    bool found = false;
    if (meta->name != NULL && strcmp(meta->name, work->result.commit.name.text) != 0) {
        commit_find(&self->run, &self->list, meta, &found, &work->result.commit, &ignored);
    }
    return CKPTD_OK;
}

static void plan_pruning(job_runner *self, job *work)
{
    const save_meta *meta = &work->request.save.meta;
    prune_request *next = &self->to_prune;
    *next = (prune_request){meta->retention, "", meta->lineage, work->result.commit.commit};
    if (next->policy.best_metric != NULL) {
        snprintf(next->best_metric, sizeof next->best_metric, "%s", next->policy.best_metric);
        next->policy.best_metric = next->best_metric;
    }
    work->result.prunes = meta_policy_prunes(&next->policy);
}

static ckptd_code make_durable(job_runner *self, job *work, ckptd_error *error)
{
    if (work->request.kind == JOB_FILE) {
        return save_file(self, work, error);
    }
    TRY(open_epoch(self, error));
    TRY(self->id.ranks == 1 ? save_alone(self, work, error) : save_together(self, work, error));
    if (self->id.rank == 0) {
        TRY(give_names(self, work, error));
        plan_pruning(self, work);
    }
    return CKPTD_OK;
}

static ckptd_code apply_removal(job_runner *self, job *work, ckptd_error *error)
{
    /* The loop leaves a removal's state alone until the thread is done. */
    if (work->state == JOB_CANCELLED) {
        return error_set(error, CKPTD_ERR_INTERRUPTED, MESSAGE_CANCELLED);
    }
    /* Done again, it could take away what a later save has made since. */
    if (work->request.repeated) {
        return CKPTD_OK;
    }
    TRY(open_epoch(self, error));
    TRY(take_over(self, work, error));
    const remove_request *asked = &work->request.removal;
    removal what = {.label = asked->label,
                    .with_checkpoint = asked->with_checkpoint,
                    .displaced = asked->displaced,
                    .releases = asked->releases,
                    .step = asked->step,
                    .lineage = asked->lineage,
                    .policy = asked->retention};
    what.policy.damaged_epoch = self->id.epoch;
    const ckptd_hooks hooks = hooks_of(work);
    const short_name path = epoch_path(self);
    return removal_apply(&(namer){&self->run, &self->list, path.text, &hooks}, &what, error);
}

static bool is_fenced(const job_runner *self)
{
    struct stat by_path;
    struct stat opened;
    ckptd_error ignored;
    if (folder_is_gone(&self->run, epoch_path(self).text)) {
        return !self->makes_epoch;
    }
    return self->epoch.fd >= 0 &&
           folder_stat(&self->run, epoch_path(self).text, &by_path, &ignored) == CKPTD_OK &&
           folder_stat(&self->epoch, "", &opened, &ignored) == CKPTD_OK &&
           opened.st_ino != by_path.st_ino;
}

/* Adds what the user can act on to a failure. */
static void explain(const job_runner *self, const job *work, ckptd_error *error)
{
    uint64_t free_bytes = 0;
    ckptd_error ignored;
    const folder disk = {.fd = self->only_files ? work->request.folder_fds[0] : self->run.fd};
    if (!self->only_files && is_fenced(self)) {
        error_format(error, CKPTD_ERR_FENCED,
                     "%s/%s is gone: a newer job took the run over, or the directory was deleted. "
                     "Open the run again to go on saving",
                     self->run.path, epoch_path(self).text);
    } else if (error->code == CKPTD_ERR_NO_SPACE && atomic_load(&work->progress.total_bytes) > 0 &&
               folder_free_bytes(&disk, &free_bytes, &ignored) == CKPTD_OK) {
        error_format_suffix(error, " (needs up to %s, %s free)",
                            text_size(atomic_load(&work->progress.total_bytes)).text,
                            text_size(free_bytes).text);
    }
    if (work->request.kind == JOB_FILE) {
        return;
    }
    if (job_is_save(work)) {
        error_format_prefix(error, "saving step %" PRId64, job_step(work));
    } else if (work->request.removal.label != NULL) {
        error_format_prefix(error, "removing '%s'", work->request.removal.label);
    } else {
        error_format_prefix(error, "removing step %" PRId64, work->request.removal.step);
    }
}

void job_runner_run(job_runner *self, job *work)
{
    ckptd_error error;
    const ckptd_code code =
        job_is_save(work) ? make_durable(self, work, &error) : apply_removal(self, work, &error);
    if (code != CKPTD_OK) {
        explain(self, work, &error);
        work->result.failure = error;
        if (work->request.kind == JOB_FILE) {
            self->file_failure = error;
        } else if (work->request.kind == JOB_COMMIT && self->id.ranks == 1) {
            /* The client made the folder, so it is there however early this has failed. */
            commit_discard(&self->run, epoch_path(self).text,
                           meta_folder_name(&work->request.save.meta).text, &error);
        }
        self->owes_names |= job_is_save(work) && self->id.rank == 0;
        self->list.is_listed = false;
    }
    if (work->request.kind == JOB_COMMIT) {
        self->commit_sequence = work->request.sequence;
    }
}

ckptd_code job_runner_prune(job_runner *self, ckptd_error *error)
{
    const prune_request *asked = &self->to_prune;
    catalog_items expired = {0};
    ckptd_error warning = {0};
    ckptd_code code = catalog_ensure(&self->run, &self->list, error);
    if (code == CKPTD_OK) {
        code = retention_choose(&self->run, &self->list, &asked->policy, asked->lineage,
                                asked->commit, &expired, error);
    }
    if (code == CKPTD_OK) {
        const ckptd_hooks hooks = {.warn = add_warning, .user = &warning};
        twins_keep_apart(&self->run, &self->list, asked->lineage, &expired, &hooks);
        code = retention_prune(&self->run, epoch_path(self).text, &expired, error);
    }
    for (size_t i = 0; i < expired.count; i++) {
        log_line(LOG_LEVEL_INFO, "%s/%s is pruned", self->run.path, expired.items[i]->name);
    }
    free((void *)expired.items);
    if (code != CKPTD_OK) {
        return error_prefix(error, "an old checkpoint could not be pruned");
    }
    *error = warning;
    return warning.code;
}

void job_runner_count_damage(job_runner *self, size_t *damaged_count)
{
    size_t count = 0;
    ckptd_error ignored;
    if (self->id.rank == 0 && !self->only_files &&
        damage_count(&self->run, &self->list, true, &count, &ignored) == CKPTD_OK) {
        *damaged_count = count;
    }
}

ckptd_code job_runner_empty_trash(job_runner *self, ckptd_error *error)
{
    if (self->epoch.fd < 0 || self->id.rank != 0) {
        return CKPTD_OK;
    }
    const ckptd_code code = trash_empty(&self->run, &self->epoch, error);
    /* If the epoch is gone, whoever fenced it has tidied up. */
    if (code == CKPTD_OK || code == CKPTD_ERR_NOT_FOUND) {
        return CKPTD_OK;
    }
    return error_prefix(error, "removing pruned checkpoints");
}

void job_runner_drop_slots(job_runner *self)
{
    for (size_t i = 0; i < COUNT_OF(self->views); i++) {
        slot_map_view_drop(&self->views[i]);
    }
}

void job_runner_close(job_runner *self, bool for_good)
{
    ckptd_error ignored;
    if (for_good && self->id.ranks > 1 && !self->makes_epoch &&
        open_epoch(self, &ignored) == CKPTD_OK) {
        missing_ranks_declare(&self->epoch, self->id.rank, self->highest_step);
    }
    job_runner_drop_slots(self);
    dedup_drop_spares(&self->history, &self->epoch, self->id.rank);
    dedup_history_free(&self->history);
    catalog_free(&self->list);
    pool_free(self->io);
    self->io = NULL;
    folder_close(&self->epoch);
    forkguard_close(&self->run.fd);
    forkguard_close(&self->live_fd);
}

/* Rank 0 begins an epoch:
 *
 *     lock the run -> settle the older epochs (recovery.c) -> make a draft folder with a "live"
 * file and, for several ranks, a "job" file -> rename it to .pending/NUMBER -> lock "live" -> sync
 *     -> remove the settled epochs' folders
 *
 * It hands the other ranks a join token. They wait until they see a job file that matches the
 * token, and share the lock.
 *
 * A second live job is refused at the run's lock or, where locks do not work, when both make the
 * same folder. A filesystem that cannot rename the draft could not commit a save either. A rank
 * that never sees the job file does not share the directory. A crash on the way leaves at most a
 * draft or an empty epoch, which the next job removes.
 *
 * On a disk that is full or read-only the epoch is postponed: it has a number and no folder, and
 * the daemons make that before each save until they succeed. */
#include "common/repo/epoch.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/format/signature.h"
#include "common/fs/lockfile.h"
#include "common/repo/marker_file.h"
#include "common/repo/recovery.h"
#include "common/store/posix.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/hooks.h"

/* A killed trainer holds its lock until the kernel has torn it down. */
enum { LOCK_TIMEOUT_MS = 2000, LOCK_POLL_MS = 20 };

/* NFS remembers for up to a minute that a name was not there. */
enum { JOIN_TIMEOUT_MS = 65000, JOIN_WARN_MS = 5000 };

/* A join token is the epoch's number, and below it so many bits of its writer. */
enum { JOIN_TOKEN_WRITER_BITS = 28 };
#define JOIN_TOKEN_WRITER_MASK ((UINT64_C(1) << JOIN_TOKEN_WRITER_BITS) - 1)
/* With this bit those are the whole writer, since there is no job file to tell the rest. */
#define JOIN_TOKEN_POSTPONED (UINT64_C(1) << 62)

#define READ_INSTEAD "To only read the run, use ckptd.restore, or a reader in C"

static ckptd_code lock_run(const folder *run, uint64_t timeout_ms, const ckptd_hooks *hooks,
                           int *fd, ckptd_error *error)
{
    const uint64_t deadline_ms = clock_ms() + size_min(timeout_ms, LOCK_TIMEOUT_MS);
    for (;;) {
        lock_owner owner;
        const ckptd_code code = lockfile_take(run, NAME_RUN_LOCK, fd, &owner, error);
        if (code != CKPTD_ERR_LOCKED) {
            return code;
        }
        if (clock_ms() >= deadline_ms) {
            return error_set(
                error, CKPTD_ERR_LOCKED,
                "another live job writes %s: pid %" PRIu64 " on host %s. End that job, "
                "or give this one another directory. " READ_INSTEAD,
                run->path, owner.pid, owner.host[0] != '\0' ? owner.host : "(unknown)");
        }
        TRY(hooks_check(hooks, error));
        clock_sleep_ms(LOCK_POLL_MS);
    }
}

static ckptd_code fill_draft(const folder *pending, const char *name, const epoch *begun,
                             ckptd_error *error)
{
    folder draft;
    TRY(folder_make_in(pending, name, &draft, NULL, error));
    ckptd_code code = lockfile_create(&draft, NAME_EPOCH_LOCK, error);
    if (code == CKPTD_OK && (begun->ranks > 1 || begun->is_postponed)) {
        json_out marker = json_begin();
        json_add_text(&marker, marker.root, "writer", begun->writer.text);
        json_add_count(&marker, marker.root, "ranks", begun->ranks);
        code = marker_file_write(&draft, NAME_JOB, &marker, error);
    }
    folder_close(&draft);
    return code;
}

static ckptd_code publish_draft(const folder *run, const folder *pending, const char *draft,
                                const char *name, ckptd_error *error)
{
    const ckptd_code code = folder_rename(pending, draft, name, error);
    struct stat status;
    ckptd_error ignored;
    if (code != CKPTD_OK && folder_stat(pending, name, &status, &ignored) == CKPTD_OK) {
        return error_set(error, CKPTD_ERR_LOCKED, "another job has just made %s/%s. " READ_INSTEAD,
                         pending->path, name);
    }
    if (code == CKPTD_ERR_UNSUPPORTED || code == CKPTD_ERR_DENIED || code == CKPTD_ERR_INVALID) {
        error->code = CKPTD_ERR_UNSUPPORTED;
        error_format_prefix(error,
                            "the filesystem of %s cannot rename a folder, which is how a save is "
                            "committed",
                            run->path);
        return error_suffix(error, ". Save elsewhere, and copy checkpoints here. " READ_INSTEAD);
    }
    return code;
}

static ckptd_code make_folder(const folder *run, const folder *pending, const epoch *begun,
                              ckptd_error *error)
{
    const short_name name = name_number(begun->number);
    short_name draft;
    snprintf(draft.text, sizeof draft.text, "%" PRIu64 ".new-%s", begun->number, token_make().text);
    if (fill_draft(pending, draft.text, begun, error) != CKPTD_OK ||
        publish_draft(run, pending, draft.text, name.text, error) != CKPTD_OK) {
        ckptd_error ignored;
        folder_remove(pending, draft.text, &ignored);
        return error_code(error);
    }
    return CKPTD_OK;
}

static ckptd_code share_lock(const folder *run, epoch *own, ckptd_error *error)
{
    const short_name path = name_epoch_path(own->number, false);
    return lockfile_share(run, name_in(path.text, NAME_EPOCH_LOCK).text, &own->live_fd, error);
}

/* Intents wait in the epoch while their checkpoint commits, so it must outlast power loss. */
static ckptd_code enter_folder(const folder *run, const folder *pending, epoch *own,
                               ckptd_error *error)
{
    TRY(share_lock(run, own, error));
    TRY(folder_sync(pending, error));
    return folder_sync(run, error);
}

static ckptd_code read_head(const folder *run, catalog *list, epoch_head *head, ckptd_error *error)
{
    catalog_item *newest = NULL;
    TRY(catalog_refresh(run, list, error));
    TRY(catalog_find_head(list, &newest, error));
    *head = (epoch_head){.new_lineage = list->next_commit, .found = newest != NULL};
    if (newest == NULL) {
        return CKPTD_OK;
    }
    head->step = newest->step;
    head->lineage = newest->root.meta.lineage;
    folder opened;
    ckptd_code code = catalog_item_open(run, newest, &opened, error);
    if (code == CKPTD_OK) {
        code = signature_read(posix_store(&opened), &newest->root, &head->signature, error);
    }
    folder_close(&opened);
    return catalog_failure_may_pass(code) ? code : CKPTD_OK;
}

static ckptd_code choose_number(const folder *run, catalog *list, bool has_rivals, epoch *begun,
                                ckptd_error *error)
{
    uint64_t highest = 0;
    TRY(recovery_find_highest(run, &highest, error));
    TRY(read_head(run, list, &begun->head, error));
    begun->number = size_max(highest, list->highest_epoch) + 1;
    if (begun->number >= JOIN_TOKEN_POSTPONED >> JOIN_TOKEN_WRITER_BITS) {
        return error_set(error, CKPTD_ERR_LIMIT, "%s has used the last epoch number", run->path);
    }
    /* Each job that has committed nothing so far may yet start a lineage of its own. */
    if (has_rivals) {
        begun->head.new_lineage += begun->number - 1 - list->highest_epoch;
    }
    return CKPTD_OK;
}

/* The older epochs go first: what they left behind may be what fills the disk. Their emptied
 * folders go last, so that the highest number is on disk at every moment. */
/* A checkpoint of format 1 names no run. Alone in a folder that no job has opened, it is a copy, so
 * the run gets an id that does not adopt it. */
static ckptd_code disown_lone_copy(const folder *run, catalog *list, ckptd_error *error)
{
    TRY(catalog_refresh(run, list, error));
    if (list->id_is_stored || list->count != 1 || list->links.count > 0) {
        return CKPTD_OK;
    }
    return run_id_write(run, run, ".", &(run_id){.id = token_make()}, error);
}

static ckptd_code begin_next(const folder *run, catalog *list, uint64_t timeout_ms,
                             const ckptd_hooks *hooks, epoch *begun, ckptd_error *error)
{
    folder pending;
    uint64_t standing = 0;
    struct stat status;
    const bool is_new = folder_stat(run, NAME_RUN_LOCK, &status, error) == CKPTD_ERR_NOT_FOUND;
    TRY(lock_run(run, timeout_ms, hooks, &begun->run_lock_fd, error));
    if (is_new) {
        TRY(disown_lone_copy(run, list, error));
    }
    TRY(folder_make_in(run, NAME_PENDING, &pending, NULL, error));
    ckptd_code code = CKPTD_OK;
    if (recovery_settle(run, list, &pending, timeout_ms, hooks, &standing, error) != CKPTD_OK ||
        choose_number(run, list, standing > 0, begun, error) != CKPTD_OK ||
        make_folder(run, &pending, begun, error) != CKPTD_OK ||
        enter_folder(run, &pending, begun, error) != CKPTD_OK) {
        code = error_code(error);
    } else {
        recovery_sweep(run, &pending, begun->number);
    }
    folder_close(&pending);
    return code;
}

static token writer_of(uint64_t join_token)
{
    token writer;
    snprintf(writer.text, sizeof writer.text, "%016" PRIx64, join_token & JOIN_TOKEN_WRITER_MASK);
    return writer;
}

/* `error` says why the run cannot be written. That stands if there is nothing to restore. */
static ckptd_code postpone(const folder *run, catalog *list, const ckptd_hooks *hooks, epoch *begun,
                           ckptd_error *error)
{
    ckptd_error reading;
    forkguard_close(&begun->live_fd);
    if (choose_number(run, list, false, begun, &reading) != CKPTD_OK || list->count == 0) {
        return error_code(error);
    }
    begun->is_postponed = true;
    if (begun->ranks > 1) {
        begun->writer = writer_of(epoch_join_token(begun));
    }
    hooks_warn(hooks, "%s. Restoring works, but saving will fail until %s", error->message,
               error->code == CKPTD_ERR_NO_SPACE ? "there is room: `ckptctl prune` makes some"
                                                 : "the run can be written");
    return CKPTD_OK;
}

ckptd_code epoch_begin(const folder *run, uint32_t ranks, uint64_t timeout_ms,
                       const ckptd_hooks *hooks, epoch *begun, ckptd_error *error)
{
    *begun = (epoch){.writer = token_make(), .ranks = ranks, .run_lock_fd = -1, .live_fd = -1};
    catalog list = {0};
    ckptd_code code = begin_next(run, &list, timeout_ms, hooks, begun, error);
    if (code == CKPTD_ERR_NO_SPACE || code == CKPTD_ERR_DENIED) {
        code = postpone(run, &list, hooks, begun, error);
    }
    catalog_free(&list);
    if (code != CKPTD_OK) {
        epoch_end(run, begun, false);
    }
    return code;
}

uint64_t epoch_join_token(const epoch *begun)
{
    return (begun->is_postponed ? JOIN_TOKEN_POSTPONED : 0) |
           begun->number << JOIN_TOKEN_WRITER_BITS |
           (strtoull(begun->writer.text, NULL, 16) & JOIN_TOKEN_WRITER_MASK);
}

/* CKPTD_ERR_NOT_FOUND if the epoch has no job file that can be used. */
static ckptd_code read_job(const folder *run, uint64_t number, token *writer, uint64_t *ranks,
                           ckptd_error *error)
{
    cJSON *marker = NULL;
    const short_name path = name_epoch_path(number, false);
    TRY(marker_file_read(run, name_in(path.text, NAME_JOB).text, &marker, error));
    json_in in = {CKPTD_ERR_NOT_FOUND, error, CKPTD_OK};
    if (!token_parse(json_text(&in, marker, "writer"), writer)) {
        json_reject(&in, "writer", "16 hexadecimal digits");
    }
    *ranks = json_count(&in, marker, "ranks");
    cJSON_Delete(marker);
    return in.code;
}

/* Another rank's daemon may be at the same, or an earlier daemon may have done it. */
static ckptd_code make_unless_made(const folder *run, const folder *pending, const epoch *own,
                                   ckptd_error *error)
{
    uint64_t highest = 0;
    TRY(recovery_find_highest(run, &highest, error));
    if (highest < own->number) {
        const ckptd_code code = make_folder(run, pending, own, error);
        if (code != CKPTD_ERR_LOCKED) {
            return code;
        }
    }
    token writer;
    uint64_t ranks = 0;
    const ckptd_code code = read_job(run, own->number, &writer, &ranks, error);
    if (code == CKPTD_ERR_NOT_FOUND ||
        (code == CKPTD_OK && strcmp(writer.text, own->writer.text) != 0)) {
        return error_set(error, CKPTD_ERR_FENCED,
                         "a newer job opened %s while this one could not write there. Open the run "
                         "again to go on saving",
                         run->path);
    }
    return code;
}

ckptd_code epoch_make_postponed(const folder *run, uint64_t number, const token *writer,
                                uint32_t ranks, int *live_fd, ckptd_error *error)
{
    epoch own = {number, *writer, ranks, .is_postponed = true, .run_lock_fd = -1, .live_fd = -1};
    folder pending;
    struct stat status;
    TRY(folder_make_in(run, NAME_PENDING, &pending, NULL, error));
    ckptd_code code = folder_stat(&pending, "", &status, error);
    if (code == CKPTD_OK) {
        pending.mode = status.st_mode & 0777; /* a client's umask shows there */
        code = make_unless_made(run, &pending, &own, error);
    }
    if (code == CKPTD_OK) {
        code = enter_folder(run, &pending, &own, error);
    }
    folder_close(&pending);
    if (code != CKPTD_OK) {
        forkguard_close(&own.live_fd);
        return code;
    }
    forkguard_close(live_fd);
    *live_fd = own.live_fd;
    return CKPTD_OK;
}

/* CKPTD_ERR_NOT_FOUND while rank 0's epoch is not to be seen. */
static ckptd_code try_join(const folder *run, uint64_t join_token, epoch *joined,
                           ckptd_error *error)
{
    uint64_t ranks = 0;
    TRY(read_job(run, joined->number, &joined->writer, &ranks, error));
    if (epoch_join_token(joined) != join_token) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "it is another job's");
    }
    if (ranks != joined->ranks) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "world_size is %u here, and %" PRIu64 " on rank 0", joined->ranks, ranks);
    }
    return share_lock(run, joined, error);
}

ckptd_code epoch_join(const folder *run, uint64_t join_token, uint32_t ranks, uint64_t timeout_ms,
                      const ckptd_hooks *hooks, epoch *joined, ckptd_error *error)
{
    *joined = (epoch){.number = (join_token & ~JOIN_TOKEN_POSTPONED) >> JOIN_TOKEN_WRITER_BITS,
                      .ranks = ranks,
                      .is_postponed = (join_token & JOIN_TOKEN_POSTPONED) != 0,
                      .run_lock_fd = -1,
                      .live_fd = -1};
    if (joined->is_postponed) {
        joined->writer = writer_of(join_token);
        return CKPTD_OK;
    }
    const uint64_t began_ms = clock_ms();
    for (bool warned = false;; clock_sleep_ms(LOCK_POLL_MS)) {
        const ckptd_code code = try_join(run, join_token, joined, error);
        const uint64_t waited_ms = clock_ms() - began_ms;
        if (code != CKPTD_ERR_NOT_FOUND) {
            return code;
        }
        if (waited_ms >= size_min(timeout_ms, JOIN_TIMEOUT_MS)) {
            return error_set(error, CKPTD_ERR_RANKS,
                             "%s is not shared with rank 0: what rank 0 made there is not to be "
                             "seen on this node after %.0f s. All ranks need the same directory, "
                             "on a filesystem that they all mount",
                             run->path, (double)waited_ms / 1000);
        }
        if (!warned && waited_ms >= JOIN_WARN_MS) {
            hooks_warn(hooks,
                       "waiting to see rank 0's files in %s: is it shared between the nodes?",
                       run->path);
            warned = true;
        }
        TRY(hooks_check(hooks, error));
    }
}

void epoch_yield(const folder *run, const epoch *begun)
{
    ckptd_error ignored;
    const short_name path = name_epoch_path(begun->number, false);
    if (begun->live_fd >= 0 && begun->run_lock_fd >= 0) {
        folder_remove(run, name_in(path.text, NAME_EPOCH_LOCK).text, &ignored);
    } else if (begun->live_fd >= 0) {
        lockfile_release(begun->live_fd); /* only rank 0 can speak for all */
    }
    if (begun->run_lock_fd >= 0) {
        lockfile_release(begun->run_lock_fd);
    }
}

void epoch_end(const folder *run, epoch *begun, bool finished)
{
    if (finished) {
        epoch_yield(run, begun);
    }
    forkguard_close(&begun->live_fd);
    forkguard_close(&begun->run_lock_fd);
}

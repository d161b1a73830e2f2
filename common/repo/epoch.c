/* Rank 0 begins an epoch:
 *
 *     lock the run -> settle the older epochs (recovery.c) -> make .pending/NUMBER and lock its
 *     "live" file -> sync -> remove the older epochs' folders
 *
 * It then leaves a "job" file there, and hands the other ranks a join token. They wait until they
 * see a job file that matches the token, and share the lock.
 *
 * A second live job is refused at the run's lock or, where locks do not work, when both make the
 * same folder. A rank that never sees the job file does not share the directory. A crash on the way
 * leaves at most an empty epoch, which the next job settles like any other. */
#include "common/repo/epoch.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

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
                "or give this one another directory",
                run->path, owner.pid, owner.host[0] != '\0' ? owner.host : "(unknown)");
        }
        TRY(hooks_check(hooks, error));
        clock_sleep_ms(LOCK_POLL_MS);
    }
}

static ckptd_code make_epoch(const folder *pending, epoch *begun, ckptd_error *error)
{
    folder own;
    bool made = false;
    TRY(folder_make_in(pending, name_number(begun->number).text, &own, &made, error));
    ckptd_code code = CKPTD_OK;
    if (made) {
        lock_owner owner;
        code = lockfile_take(&own, NAME_EPOCH_LOCK, &begun->live_fd, &owner, error);
    } else {
        code = error_set(error, CKPTD_ERR_LOCKED, "another job has just made %s", own.path);
    }
    folder_close(&own);
    return code;
}

static ckptd_code read_head(const folder *run, catalog *list, epoch_head *head, ckptd_error *error)
{
    catalog_item *newest = NULL;
    TRY(catalog_refresh(run, list, error));
    TRY(catalog_find_head(list, &newest, error));
    *head = (epoch_head){.next_commit = list->next_commit, .found = newest != NULL};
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

/* The older epochs go first: what they left behind may be what fills the disk. Their emptied
 * folders go last, so that the highest number is on disk at every moment. */
static ckptd_code begin_next(const folder *run, const folder *pending, uint64_t timeout_ms,
                             const ckptd_hooks *hooks, epoch *begun, ckptd_error *error)
{
    uint64_t highest = 0;
    catalog list = {0};
    ckptd_code code = recovery_settle(run, &list, pending, timeout_ms, hooks, &highest, error);
    if (code == CKPTD_OK) {
        code = read_head(run, &list, &begun->head, error);
    }
    begun->number = size_max(highest, list.highest_epoch) + 1;
    catalog_free(&list);
    TRY(code);
    if (begun->number >> (63 - JOIN_TOKEN_WRITER_BITS) != 0) {
        return error_set(error, CKPTD_ERR_LIMIT, "%s has used the last epoch number", run->path);
    }
    TRY(make_epoch(pending, begun, error));
    /* Intents wait in the epoch while their checkpoint commits, so it must outlast power loss. */
    TRY(folder_sync(pending, error));
    TRY(folder_sync(run, error));
    recovery_sweep(run, pending);
    return CKPTD_OK;
}

ckptd_code epoch_begin(const folder *run, uint64_t timeout_ms, const ckptd_hooks *hooks,
                       epoch *begun, ckptd_error *error)
{
    *begun = (epoch){.run_lock_fd = -1, .live_fd = -1, .writer = token_make()};
    TRY(lock_run(run, timeout_ms, hooks, &begun->run_lock_fd, error));
    folder pending;
    ckptd_code code = folder_make_in(run, NAME_PENDING, &pending, NULL, error);
    if (code == CKPTD_OK) {
        code = begin_next(run, &pending, timeout_ms, hooks, begun, error);
    }
    folder_close(&pending);
    if (code != CKPTD_OK) {
        epoch_end(run, begun, false);
    }
    return code;
}

ckptd_code epoch_invite(const folder *run, epoch *begun, uint32_t world_size, ckptd_error *error)
{
    assert(begun->run_lock_fd >= 0 && begun->live_fd >= 0);
    folder own;
    TRY(folder_open_in(run, name_epoch_path(begun->number, false).text, &own, error));
    ckptd_code code = lockfile_share(&own, NAME_EPOCH_LOCK, &begun->live_fd, error);
    if (code == CKPTD_OK) {
        json_out marker = json_begin();
        json_add_text(&marker, marker.root, "writer", begun->writer.text);
        json_add_count(&marker, marker.root, "ranks", world_size);
        code = marker_file_write(&own, NAME_JOB, &marker, error);
    }
    folder_close(&own);
    return code;
}

uint64_t epoch_join_token(const epoch *begun)
{
    return begun->number << JOIN_TOKEN_WRITER_BITS |
           strtoull(begun->writer.text, NULL, 16) % (UINT64_C(1) << JOIN_TOKEN_WRITER_BITS);
}

/* CKPTD_ERR_NOT_FOUND while rank 0's epoch is not to be seen. */
static ckptd_code try_join(const folder *run, uint64_t join_token, uint32_t world_size,
                           epoch *joined, ckptd_error *error)
{
    const short_name path = name_epoch_path(joined->number, false);
    cJSON *marker = NULL;
    TRY(marker_file_read(run, name_in(path.text, NAME_JOB).text, &marker, error));
    json_in in = {CKPTD_ERR_NOT_FOUND, error, CKPTD_OK};
    const bool is_ours = token_parse(json_text(&in, marker, "writer"), &joined->writer) &&
                         epoch_join_token(joined) == join_token;
    const uint64_t ranks = json_count(&in, marker, "ranks");
    cJSON_Delete(marker);
    if (!is_ours) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "it is another job's");
    }
    if (ranks != world_size) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "world_size is %u here, and %" PRIu64 " on rank 0", world_size, ranks);
    }
    return lockfile_share(run, name_in(path.text, NAME_EPOCH_LOCK).text, &joined->live_fd, error);
}

ckptd_code epoch_join(const folder *run, uint64_t join_token, uint32_t world_size,
                      uint64_t timeout_ms, const ckptd_hooks *hooks, epoch *joined,
                      ckptd_error *error)
{
    *joined =
        (epoch){.number = join_token >> JOIN_TOKEN_WRITER_BITS, .run_lock_fd = -1, .live_fd = -1};
    const uint64_t began_ms = clock_ms();
    for (bool warned = false;; clock_sleep_ms(LOCK_POLL_MS)) {
        const ckptd_code code = try_join(run, join_token, world_size, joined, error);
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
    if (begun->run_lock_fd < 0) {
        lockfile_release(begun->live_fd); /* only rank 0 can speak for all */
        return;
    }
    ckptd_error ignored;
    folder_remove(run, name_in(name_epoch_path(begun->number, false).text, NAME_EPOCH_LOCK).text,
                  &ignored);
    lockfile_release(begun->run_lock_fd);
}

void epoch_end(const folder *run, epoch *begun, bool finished)
{
    if (finished && begun->live_fd >= 0) {
        epoch_yield(run, begun);
    }
    forkguard_close(&begun->live_fd);
    forkguard_close(&begun->run_lock_fd);
}

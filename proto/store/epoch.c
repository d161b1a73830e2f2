#include "proto/store/epoch.h"

#include <inttypes.h>

#include "proto/base/clock.h"
#include "proto/base/forkguard.h"
#include "proto/base/hooks.h"
#include "proto/store/lockfile.h"
#include "proto/store/recovery.h"

/* A killed trainer holds its lock until the kernel has torn it down. */
enum { LOCK_PATIENCE_MS = 2000, LOCK_POLL_MS = 20 };

static ckptd_code lock_run(const folder *run, uint64_t timeout_ms, const ckptd_hooks *hooks,
                           int *fd, ckptd_error *error)
{
    const uint64_t deadline_ms = clock_ms() + size_min(timeout_ms, LOCK_PATIENCE_MS);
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
    lock_owner owner;
    const ckptd_code code =
        made ? lockfile_take(&own, NAME_EPOCH_LOCK, &begun->live_fd, &owner, error)
             : error_set(error, CKPTD_ERR_LOCKED, "another job has just made %s", own.path);
    folder_close(&own);
    return code;
}

/* The older epochs go first: what they left behind may be what fills the disk. Their emptied
 * folders go last, so that the highest number is on disk at every moment. */
static ckptd_code take_next(const folder *run, const folder *pending, uint64_t timeout_ms,
                            const ckptd_hooks *hooks, epoch *begun, ckptd_error *error)
{
    uint64_t highest = 0;
    TRY(recovery_settle(run, pending, timeout_ms, hooks, &highest, error));
    TRY(catalog_find_tip(run, &begun->tip, error));
    begun->number = size_max(highest, begun->tip.epoch) + 1;
    if (begun->number >= COUNT_LIMIT) {
        return error_set(error, CKPTD_ERR_LIMIT, "%s has used the last epoch number", run->path);
    }
    TRY(make_epoch(pending, begun, error));
    /* Labels wait in the epoch while their checkpoint commits, so it must outlast power loss. */
    TRY(folder_sync(pending, error));
    TRY(folder_sync(run, error));
    recovery_sweep(run, pending);
    return CKPTD_OK;
}

ckptd_code epoch_begin(const folder *run, uint64_t timeout_ms, const ckptd_hooks *hooks,
                       epoch *begun, ckptd_error *error)
{
    *begun = (epoch){.run_lock_fd = -1, .live_fd = -1};
    TRY(lock_run(run, timeout_ms, hooks, &begun->run_lock_fd, error));
    folder pending;
    ckptd_code code = folder_make_in(run, NAME_PENDING, &pending, NULL, error);
    if (code == CKPTD_OK) {
        code = take_next(run, &pending, timeout_ms, hooks, begun, error);
    }
    folder_close(&pending);
    if (code != CKPTD_OK) {
        epoch_end(run, begun, false);
    }
    return code;
}

void epoch_yield(const folder *run, const epoch *begun)
{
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

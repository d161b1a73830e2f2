/* Recovery makes two passes over the older epochs, each from the oldest on:
 *
 *     1. wait until the epoch's daemon is done, or makes no progress -> fence the epoch by a rename
 *     2. empty its trash -> delete the saves that are incomplete or overtaken -> finish its intents
 *        -> commit the complete saves in order, each with its names
 *
 * Every step is a rename or can be done again, so a recovery that is killed leaves the rest to the
 * next. A save is dropped, with a warning, only on proof that it is incomplete or does not fit
 * together. A read error or a lack of memory fails the opening instead, and loses nothing. */
#include "common/repo/recovery.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/fs/lockfile.h"
#include "common/repo/commit.h"
#include "common/repo/naming.h"
#include "common/repo/rank_set.h"
#include "common/repo/trash.h"
#include "common/store/posix.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"

enum {
    POLL_MS = 10,
    PROGRESS_CHECK_MS = 250, /* between checks for progress */
    WARN_AFTER_MS = 5000,
    QUIET_MS = 5000 /* with no lock to go by, this long without progress means dead */
};

typedef ARRAY(uint64_t) numbers;

static int compare_numbers(const void *left, const void *right)
{
    return COMPARE(*(const uint64_t *)left, *(const uint64_t *)right);
}

/* The folders in `parent` that are called a number and `suffix`, in rising order. The caller frees
 * found->items, also on failure. */
static ckptd_code list_numbered(const folder *parent, const char *suffix, numbers *found,
                                ckptd_error *error)
{
    *found = (numbers){0};
    folder_items list;
    TRY(folder_list(parent, &list, error));
    bool pushed = true;
    for (size_t i = 0; pushed && i < list.count; i++) {
        uint64_t number = 0;
        if (list.items[i].is_folder && name_parse_number(list.items[i].name, suffix, &number)) {
            pushed = array_push(found, number);
        }
    }
    folder_items_free(&list);
    if (!pushed) {
        return error_no_memory(error);
    }
    if (found->count > 1) {
        qsort(found->items, found->count, sizeof *found->items, compare_numbers);
    }
    return CKPTD_OK;
}

/* A number that changes as an epoch's saves and trash do; 0 if it has none. */
static uint64_t fingerprint(const folder *old)
{
    uint64_t sum = 0;
    ckptd_error ignored;
    folder_items list;
    if (folder_list(old, &list, &ignored) == CKPTD_OK) {
        for (size_t i = 0; i < list.count; i++) {
            if (list.items[i].is_folder) {
                sum += rank_set_fingerprint(old, list.items[i].name);
            }
        }
        folder_items_free(&list);
    }
    return sum;
}

static ckptd_code await_daemon(const folder *old, uint64_t timeout_ms, const ckptd_hooks *hooks,
                               ckptd_error *error)
{
    const uint64_t began_ms = clock_ms();
    uint64_t changed_ms = began_ms;
    uint64_t checked_ms = began_ms;
    uint64_t seen = fingerprint(old);
    for (bool warned = false;; clock_sleep_ms(POLL_MS)) {
        lock_state state = LOCK_ABSENT;
        lock_owner owner;
        TRY(lockfile_probe(old, NAME_EPOCH_LOCK, &state, &owner, error));
        const uint64_t now_ms = clock_ms();
        if (now_ms - checked_ms >= PROGRESS_CHECK_MS) {
            const uint64_t current = fingerprint(old);
            if (current != seen) {
                changed_ms = now_ms;
            }
            checked_ms = now_ms;
            seen = current;
        }
        const uint64_t quiet_ms = checked_ms - changed_ms;
        const uint64_t max_quiet_ms =
            seen == 0 ? 2 * PROGRESS_CHECK_MS : size_min(QUIET_MS, timeout_ms);
        if (state == LOCK_ABSENT || state == LOCK_FREE ||
            (state == LOCK_UNSURE && quiet_ms >= max_quiet_ms)) {
            return CKPTD_OK;
        }
        if (quiet_ms >= timeout_ms) {
            hooks_warn(hooks,
                       "the daemon that writes %s for pid %" PRIu64 " on %s made no progress for "
                       "%.1f s; its unfinished saves are dropped",
                       old->path, owner.pid, owner.host, (double)quiet_ms / 1000);
            return CKPTD_OK;
        }
        if (!warned && now_ms - began_ms >= WARN_AFTER_MS) {
            hooks_warn(hooks,
                       "waiting for the daemon to finish the saves in %s of pid %" PRIu64 " on %s",
                       old->path, owner.pid, owner.host);
            warned = true;
        }
        TRY(hooks_check(hooks, error));
    }
}

static ckptd_code fence(const folder *run, const folder *pending, uint64_t number,
                        uint64_t timeout_ms, const ckptd_hooks *hooks, ckptd_error *error)
{
    folder old;
    TRY(folder_open_in(pending, name_number(number).text, &old, error));
    const ckptd_code code = await_daemon(&old, timeout_ms, hooks, error);
    folder_close(&old);
    TRY(code);
    return folder_rename(run, name_epoch_path(number, false).text,
                         name_epoch_path(number, true).text, error);
}

typedef struct complete_save {
    uint64_t sequence; /* rank 0's; first, so that compare_numbers sorts by it */
    short_name name;
} complete_save;

static_assert(offsetof(complete_save, sequence) == 0, "compare_numbers reads it");

typedef ARRAY(complete_save) complete_saves;

/* An older epoch that has been fenced. */
typedef struct fenced_epoch {
    const folder *run;
    catalog *list;
    folder directory;
    uint64_t number;
    const ckptd_hooks *hooks;
} fenced_epoch;

static void warn_of_drop(const fenced_epoch *old, const char *name, const char *reason)
{
    hooks_warn(old->hooks, "%s: the save '%s' of an earlier job (epoch %" PRIu64 ") is dropped: %s",
               old->run->path, name, old->number, reason);
}

/* Lists a save if it is complete and newer than every checkpoint, and otherwise deletes it. */
static ckptd_code list_or_discard(const fenced_epoch *old, const short_name *name,
                                  complete_saves *complete, ckptd_error *error)
{
    folder save;
    catalog_item *newest = NULL;
    TRY(catalog_refresh(old->run, old->list, error));
    TRY(catalog_find_head(old->list, &newest, error));
    const save_meta head = newest != NULL ? newest->root.meta : (save_meta){0};
    TRY(folder_open_in(&old->directory, name->text, &save, error));
    manifest gathered;
    const ckptd_code code = manifest_gather(posix_store(&save), &gathered, error);
    const complete_save found = {gathered.meta.sequence, *name};
    manifest_free(&gathered);
    folder_close(&save);
    const bool overtaken =
        head.epoch > old->number ||
        (code == CKPTD_OK && head.epoch == old->number && head.sequence >= found.sequence);
    if (code == CKPTD_ERR_DAMAGED && !overtaken) {
        warn_of_drop(old, name->text, "it was never completed");
    }
    if (code == CKPTD_ERR_DAMAGED || overtaken) {
        /* A stale daemon may still be adding files, so a failure here waits for the next time. */
        commit_discard(old->run, name_epoch_path(old->number, true).text, name->text, error);
        return CKPTD_OK;
    }
    TRY(code);
    if (!array_push(complete, found)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static ckptd_code find_complete_saves(const fenced_epoch *old, complete_saves *complete,
                                      ckptd_error *error)
{
    folder_items list;
    TRY(folder_list(&old->directory, &list, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < list.count; i++) {
        if (!list.items[i].is_folder) {
            continue;
        }
        uint64_t count = 0;
        int64_t step = 0;
        short_name name;
        if (name_parse_number(list.items[i].name, "", &count)) {
            name = name_number(count);
        } else if (name_parse_rendezvous(list.items[i].name, &step, &count)) {
            name = name_rendezvous(step, count);
        } else {
            continue;
        }
        code = list_or_discard(old, &name, complete, error);
        if (code == CKPTD_ERR_NOT_FOUND) {
            code = CKPTD_OK;
        }
    }
    folder_items_free(&list);
    if (complete->count > 1) {
        qsort(complete->items, complete->count, sizeof *complete->items, compare_numbers);
    }
    return code;
}

/* One that is gone, or whose ranks' parts do not fit together, is no failure of recovery. */
static ckptd_code commit_complete_save(const fenced_epoch *old, const char *name,
                                       ckptd_error *error)
{
    folder save;
    commit_result result;
    ckptd_code code = folder_open_in(&old->directory, name, &save, error);
    if (code == CKPTD_OK) {
        code = commit_save(old->run, old->list, name_epoch_path(old->number, true).text, name,
                           &save, &result, error);
    }
    folder_close(&save);
    if (code == CKPTD_ERR_MISMATCH) {
        warn_of_drop(old, name, error->message);
        return CKPTD_OK;
    }
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

/* A daemon that died between its rename and its sync left a checkpoint that is not durable, so the
 * run is synced in any case. */
static ckptd_code finish_names(const fenced_epoch *old, ckptd_error *error)
{
    TRY(folder_sync(old->run, error));
    const short_name path = name_epoch_path(old->number, true);
    const ckptd_hooks hooks = {.warn = old->hooks->warn, .user = old->hooks->user};
    return naming_finish_all(&(namer){old->run, old->list, path.text, &hooks}, old->number, error);
}

/* All deleting comes before any commit, which needs a little space. */
static ckptd_code finish_saves(const fenced_epoch *old, complete_saves *saves, ckptd_error *error)
{
    ckptd_error ignored;
    trash_empty(old->run, &old->directory, &ignored);
    TRY(find_complete_saves(old, saves, error));
    TRY(finish_names(old, error));
    for (size_t i = 0; i < saves->count; i++) {
        TRY(commit_complete_save(old, saves->items[i].name.text, error));
        TRY(finish_names(old, error));
    }
    return CKPTD_OK;
}

static ckptd_code settle_fenced(const folder *run, catalog *list, uint64_t number,
                                const ckptd_hooks *hooks, ckptd_error *error)
{
    fenced_epoch old = {.run = run, .list = list, .number = number, .hooks = hooks};
    TRY(folder_open_in(run, name_epoch_path(number, true).text, &old.directory, error));
    complete_saves saves = {0};
    const ckptd_code code = finish_saves(&old, &saves, error);
    free(saves.items);
    folder_close(&old.directory);
    return code;
}

ckptd_code recovery_settle(const folder *run, catalog *list, const folder *pending,
                           uint64_t timeout_ms, const ckptd_hooks *hooks, uint64_t *highest,
                           ckptd_error *error)
{
    *highest = 0;
    numbers live = {0};
    numbers fenced = {0};
    ckptd_code code = list_numbered(pending, "", &live, error);
    for (size_t i = 0; code == CKPTD_OK && i < live.count; i++) {
        code = fence(run, pending, live.items[i], timeout_ms, hooks, error);
    }
    if (code != CKPTD_OK) {
        goto done;
    }
    code = list_numbered(pending, NAME_FENCED_SUFFIX, &fenced, error);
    for (size_t i = 0; code == CKPTD_OK && i < fenced.count; i++) {
        assert(fenced.items[i] >= *highest);
        *highest = fenced.items[i];
        code = settle_fenced(run, list, fenced.items[i], hooks, error);
    }
done:
    free(fenced.items);
    free(live.items);
    if (code != CKPTD_OK) {
        return error_prefix(error, "settling an earlier job's saves");
    }
    return CKPTD_OK;
}

void recovery_sweep(const folder *run, const folder *pending)
{
    ckptd_error ignored;
    folder pruned;
    if (folder_open_in(pending, NAME_PRUNED, &pruned, &ignored) == CKPTD_OK) {
        trash_empty(run, &pruned, &ignored);
        folder_close(&pruned);
    }
    folder_items list;
    if (folder_list(pending, &list, &ignored) != CKPTD_OK) {
        return;
    }
    for (size_t i = 0; i < list.count; i++) {
        uint64_t number = 0;
        if (name_parse_number(list.items[i].name, NAME_FENCED_SUFFIX, &number)) {
            folder_remove(pending, list.items[i].name, &ignored);
        }
    }
    folder_items_free(&list);
}

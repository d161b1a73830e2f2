#include "common/repo/recovery.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/fs/lockfile.h"
#include "common/repo/commit.h"
#include "common/repo/label.h"
#include "common/repo/rank_set.h"
#include "common/repo/trash.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"

enum {
    POLL_MS = 10,
    LOOK_MS = 250, /* between looks for progress */
    WARN_AFTER_MS = 5000,
    QUIET_MS = 5000 /* with no lock to go by, this long without progress means dead */
};

typedef ARRAY(uint64_t) numbers;

static int compare_numbers(const void *left, const void *right)
{
    const uint64_t a = *(const uint64_t *)left;
    const uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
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
    if (found->count > 1) {
        qsort(found->items, found->count, sizeof *found->items, compare_numbers);
    }
    return pushed ? CKPTD_OK : error_no_memory(error);
}

/* A number that changes as an epoch's saves and trash do; 0 if it has none. */
static uint64_t fingerprint(const folder *old)
{
    uint64_t sum = 0;
    ckptd_error ignored;
    folder_items list;
    if (folder_list(old, &list, &ignored) == CKPTD_OK) {
        for (size_t i = 0; i < list.count; i++) {
            sum += list.items[i].is_folder ? rank_set_fingerprint(old, list.items[i].name) : 0;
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
    uint64_t looked_ms = began_ms;
    uint64_t seen = fingerprint(old);
    for (bool warned = false;; clock_sleep_ms(POLL_MS)) {
        lock_state state = LOCK_ABSENT;
        lock_owner owner;
        TRY(lockfile_probe(old, NAME_EPOCH_LOCK, &state, &owner, error));
        const uint64_t now_ms = clock_ms();
        if (now_ms - looked_ms >= LOOK_MS) {
            const uint64_t current = fingerprint(old);
            changed_ms = current == seen ? changed_ms : now_ms;
            looked_ms = now_ms;
            seen = current;
        }
        const uint64_t quiet_ms = looked_ms - changed_ms;
        const uint64_t patience_ms = seen == 0 ? 2 * LOOK_MS : size_min(QUIET_MS, timeout_ms);
        if (state == LOCK_ABSENT || state == LOCK_FREE ||
            (state == LOCK_UNSURE && quiet_ms >= patience_ms)) {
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

typedef struct leftover {
    uint64_t sequence; /* rank 0's; first, so that compare_numbers sorts by it */
    short_name name;
} leftover;

typedef ARRAY(leftover) leftovers;

/* An older epoch that has been fenced. */
typedef struct remains {
    const folder *run;
    folder old;
    uint64_t number;
    const ckptd_hooks *hooks;
} remains;

static void warn_of_drop(const remains *left, const char *name, const char *reason)
{
    hooks_warn(left->hooks,
               "%s: the save '%s' of an earlier job (epoch %" PRIu64 ") is dropped: %s",
               left->run->path, name, left->number, reason);
}

/* Lists a save if it is complete and newer than every checkpoint, and otherwise deletes it. */
static ckptd_code sift_save(const remains *left, const short_name *name, leftovers *complete,
                            ckptd_error *error)
{
    folder save;
    catalog_head tip;
    TRY(catalog_find_head(left->run, &tip, error));
    TRY(folder_open_in(&left->old, name->text, &save, error));
    manifest gathered;
    const ckptd_code code = manifest_gather(&save, &gathered, error);
    const leftover found = {gathered.meta.sequence, *name};
    manifest_free(&gathered);
    folder_close(&save);
    const bool overtaken =
        tip.epoch > left->number ||
        (code == CKPTD_OK && tip.epoch == left->number && tip.sequence >= found.sequence);
    if (code == CKPTD_ERR_DAMAGED && !overtaken) {
        warn_of_drop(left, name->text, "it was never completed");
    }
    if (code == CKPTD_ERR_DAMAGED || overtaken) {
        /* A stale daemon may still be adding files, so a failure here waits for the next time. */
        commit_discard(left->run, name_epoch_path(left->number, true).text, name->text, error);
        return CKPTD_OK;
    }
    return code != CKPTD_OK || array_push(complete, found) ? code : error_no_memory(error);
}

static ckptd_code sift_saves(const remains *left, leftovers *complete, ckptd_error *error)
{
    folder_items list;
    TRY(folder_list(&left->old, &list, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < list.count; i++) {
        uint64_t count = 0;
        int64_t step = 0;
        const bool of_one = name_parse_number(list.items[i].name, "", &count);
        if (list.items[i].is_folder &&
            (of_one || name_parse_rendezvous(list.items[i].name, &step, &count))) {
            const short_name name = of_one ? name_number(count) : name_rendezvous(step, count);
            code = sift_save(left, &name, complete, error);
            code = code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
        }
    }
    folder_items_free(&list);
    if (complete->count > 1) {
        qsort(complete->items, complete->count, sizeof *complete->items, compare_numbers);
    }
    return code;
}

/* One that is gone, or whose ranks' parts do not fit together, is no failure of recovery. */
static ckptd_code commit_left(const remains *left, const char *name, ckptd_error *error)
{
    folder save;
    commit_result result;
    ckptd_code code = folder_open_in(&left->old, name, &save, error);
    if (code == CKPTD_OK) {
        code = commit_save(left->run, name_epoch_path(left->number, true).text, name, &save,
                           &result, error);
    }
    folder_close(&save);
    if (code == CKPTD_ERR_MISMATCH) {
        warn_of_drop(left, name, error->message);
    }
    return code == CKPTD_ERR_NOT_FOUND || code == CKPTD_ERR_MISMATCH ? CKPTD_OK : code;
}

/* A daemon that died between its rename and its sync left a checkpoint that is not durable, so the
 * run is synced in any case. A label whose name is taken is lost,
 * as it would have been with a live daemon. */
static ckptd_code publish_labels(const folder *run, uint64_t number, ckptd_error *error)
{
    TRY(folder_sync(run, error));
    const ckptd_code code = label_publish(run, name_epoch_path(number, true).text, error);
    return code == CKPTD_ERR_INVALID ? CKPTD_OK : code;
}

/* All deleting comes before any commit, which needs a little space. */
static ckptd_code salvage(const remains *left, leftovers *saves, ckptd_error *error)
{
    ckptd_error ignored;
    trash_empty(left->run, &left->old, &ignored);
    TRY(sift_saves(left, saves, error));
    TRY(publish_labels(left->run, left->number, error));
    for (size_t i = 0; i < saves->count; i++) {
        TRY(commit_left(left, saves->items[i].name.text, error));
        TRY(publish_labels(left->run, left->number, error));
    }
    return CKPTD_OK;
}

static ckptd_code settle_fenced(const folder *run, uint64_t number, const ckptd_hooks *hooks,
                                ckptd_error *error)
{
    remains left = {.run = run, .number = number, .hooks = hooks};
    TRY(folder_open_in(run, name_epoch_path(number, true).text, &left.old, error));
    leftovers saves = {0};
    const ckptd_code code = salvage(&left, &saves, error);
    free(saves.items);
    folder_close(&left.old);
    return code;
}

ckptd_code recovery_settle(const folder *run, const folder *pending, uint64_t timeout_ms,
                           const ckptd_hooks *hooks, uint64_t *highest, ckptd_error *error)
{
    numbers epochs;
    ckptd_code code = list_numbered(pending, "", &epochs, error);
    for (size_t i = 0; code == CKPTD_OK && i < epochs.count; i++) {
        code = fence(run, pending, epochs.items[i], timeout_ms, hooks, error);
    }
    free(epochs.items);
    epochs = (numbers){0};

    if (code == CKPTD_OK) {
        code = list_numbered(pending, NAME_FENCED_SUFFIX, &epochs, error);
    }
    for (size_t i = 0; code == CKPTD_OK && i < epochs.count; i++) {
        *highest = epochs.items[i];
        code = settle_fenced(run, epochs.items[i], hooks, error);
    }
    free(epochs.items);
    return code == CKPTD_OK ? CKPTD_OK : error_prefix(error, "settling an earlier job's saves");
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

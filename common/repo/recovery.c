/* Recovery makes two passes over the older epochs, each from the oldest on:
 *
 *     1. wait until the epoch's daemon is done, or makes no progress -> fence the epoch by a rename
 *     2. empty its trash -> delete the saves that are incomplete or overtaken -> finish its intents
 *        -> commit the complete saves in order, each with its names
 *
 * Opening a run fences an epoch only if a lock proves that its trainer is dead. Any other epoch is
 * left standing, and only what its daemon has abandoned is committed. The new job's daemon fences
 * it before the first save, so a job that only restores displaces no one.
 *
 * Every step is a rename or can be done again, so a recovery that is killed leaves the rest to the
 * next. A save is dropped, with a warning, only on proof that it is incomplete or does not fit
 * together. A read error or a lack of memory fails the opening instead, and loses nothing. */
#include "common/repo/recovery.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/hash.h"
#include "common/fs/lockfile.h"
#include "common/fs/tree_copy.h"
#include "common/repo/commit.h"
#include "common/repo/naming.h"
#include "common/repo/rank_set.h"
#include "common/repo/trash.h"
#include "common/store/posix.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/text.h"

#define SETTLING "settling an earlier job's saves"

enum {
    POLL_MS = 10,
    PROGRESS_CHECK_MS = 250, /* between checks for progress */
    WARN_AFTER_MS = 5000,
    QUIET_MS = 5000, /* with no lock to go by, this long without progress means abandoned */
    IDLE_MS = 500    /* the same, for an epoch that shows no work at all */
};

/* A dead trainer leaves a save for each slot, and one that awaits other ranks. More mean that it
 * lives. */
enum { MAX_LAST_SAVES = 4 };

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

/* Whether it is called as a save in an epoch is. */
static bool is_save(const folder_item *item)
{
    uint64_t count = 0;
    int64_t step = 0;
    return item->is_folder && (name_parse_number(item->name, "", &count) ||
                               name_parse_rendezvous(item->name, &step, &count));
}

static uint64_t hash_of(const char *name)
{
    return hash_bytes(name, strlen(name)).low;
}

/* The different saves that have been seen in an epoch. */
typedef struct seen_saves {
    uint64_t names[MAX_LAST_SAVES + 1];
    size_t count;
} seen_saves;

static void note_save(seen_saves *saves, uint64_t name)
{
    for (size_t i = 0; i < saves->count; i++) {
        if (saves->names[i] == name) {
            return;
        }
    }
    if (saves->count < COUNT_OF(saves->names)) {
        saves->names[saves->count++] = name;
    }
}

/* A number that changes as an epoch's saves, intents and trash do. It is odd if there is a save or
 * an intent. */
static uint64_t fingerprint(const folder *old, seen_saves *saves)
{
    ckptd_error ignored;
    folder_items list;
    if (folder_list(old, &list, &ignored) != CKPTD_OK) {
        return 0;
    }
    uint64_t sum = 0;
    bool has_work = false;
    for (size_t i = 0; i < list.count; i++) {
        const folder_item *item = &list.items[i];
        if (is_save(item)) {
            note_save(saves, hash_of(item->name));
        }
        if (is_save(item) || naming_is_intent(item->name)) {
            has_work = true;
            sum += hash_of(item->name);
        }
        if (item->is_folder) {
            sum += rank_set_fingerprint(old, item->name);
        }
    }
    folder_items_free(&list);
    return sum << 1 | has_work;
}

/* What watching an older epoch has shown. */
typedef struct verdict {
    bool trainer_is_dead;
    uint64_t abandoned; /* the fingerprint of work that has come to a halt, or 0 */
} verdict;

/* How long an epoch must be quiet before its daemon is given up. */
static uint64_t patience_ms(lock_state state, const lock_owner *owner, bool has_work,
                            uint64_t timeout_ms)
{
    if (state == LOCK_HELD && (has_work || !owner->is_elsewhere)) {
        return timeout_ms;
    }
    if (state == LOCK_HELD || has_work) {
        return size_min(QUIET_MS, timeout_ms);
    }
    return size_min(IDLE_MS, timeout_ms);
}

/* The caller holds the run's lock. That proves rank 0 dead only if it used the same mount: on any
 * other, the epoch's lock may be held by a rank of a live job. */
static ckptd_code await_daemon(const folder *old, uint64_t timeout_ms, const ckptd_hooks *hooks,
                               verdict *found, ckptd_error *error)
{
    const uint64_t began_ms = clock_ms();
    uint64_t changed_ms = began_ms;
    uint64_t checked_ms = began_ms;
    seen_saves saves = {0};
    uint64_t seen = fingerprint(old, &saves);
    for (bool warned = false;; clock_sleep_ms(POLL_MS)) {
        lock_state state = LOCK_ABSENT;
        lock_owner owner;
        TRY(lockfile_probe(old, NAME_EPOCH_LOCK, &state, &owner, error));
        if (state == LOCK_ABSENT || state == LOCK_FREE) {
            *found = (verdict){.trainer_is_dead = true};
            return CKPTD_OK;
        }
        const uint64_t now_ms = clock_ms();
        if (now_ms - checked_ms >= PROGRESS_CHECK_MS) {
            const uint64_t current = fingerprint(old, &saves);
            if (current != seen) {
                changed_ms = now_ms;
            }
            checked_ms = now_ms;
            seen = current;
        }
        *found = (verdict){.trainer_is_dead = state == LOCK_HELD && !owner.is_elsewhere};
        if (!found->trainer_is_dead && saves.count > MAX_LAST_SAVES) {
            return CKPTD_OK;
        }
        const uint64_t quiet_ms = checked_ms - changed_ms;
        const bool has_work = seen % 2 == 1;
        if (quiet_ms >= patience_ms(state, &owner, has_work, timeout_ms)) {
            found->abandoned = has_work ? seen : 0;
            if (found->trainer_is_dead) {
                hooks_warn(hooks,
                           "the daemon that writes %s for pid %" PRIu64 " on %s made no progress "
                           "for %.1f s; its unfinished saves are dropped",
                           old->path, owner.pid, owner.host, (double)quiet_ms / 1000);
            }
            return CKPTD_OK;
        }
        if (!warned && (has_work || found->trainer_is_dead) && now_ms - began_ms >= WARN_AFTER_MS) {
            hooks_warn(hooks,
                       "waiting for the daemon to finish the saves in %s of pid %" PRIu64 " on %s",
                       old->path, owner.pid, owner.host);
            warned = true;
        }
        TRY(hooks_check(hooks, error));
    }
}

/* One that another job has fenced meanwhile is fine. */
static ckptd_code fence(const folder *run, uint64_t number, const ckptd_hooks *hooks,
                        ckptd_error *error)
{
    const short_name from = name_epoch_path(number, false);
    const short_name to = name_epoch_path(number, true);
    const ckptd_hooks quiet = {.interrupted = hooks->interrupted, .user = hooks->user};
    const ckptd_code code =
        tree_move(run, from.text, to.text, name_in(NAME_PENDING, NAME_MOVING).text, &quiet, error);
    struct stat status;
    ckptd_error ignored;
    if (code != CKPTD_OK && folder_stat(run, to.text, &status, &ignored) == CKPTD_OK) {
        return folder_remove(run, from.text, error); /* what a crash left of a move by copying */
    }
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

typedef struct complete_save {
    uint64_t sequence; /* rank 0's; first, so that compare_numbers sorts by it */
    short_name name;
} complete_save;

static_assert(offsetof(complete_save, sequence) == 0, "compare_numbers reads it");

typedef ARRAY(complete_save) complete_saves;

typedef struct old_epoch {
    const folder *run;
    catalog *list;
    folder directory;
    uint64_t number;
    bool is_fenced; /* if not, its job may live, and nothing of it is deleted */
    const ckptd_hooks *hooks;
} old_epoch;

static short_name path_of(const old_epoch *old)
{
    return name_epoch_path(old->number, old->is_fenced);
}

static void warn_of_drop(const old_epoch *old, const char *name, const char *reason)
{
    hooks_warn(old->hooks, "%s: the save '%s' of an earlier job (epoch %" PRIu64 ") is dropped: %s",
               old->run->path, name, old->number, reason);
}

/* Lists a save if it is complete and newer than every checkpoint, and otherwise deletes it. */
static ckptd_code list_or_discard(const old_epoch *old, const short_name *name,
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
    if ((code == CKPTD_ERR_DAMAGED || overtaken) && !old->is_fenced) {
        return CKPTD_OK;
    }
    if (code == CKPTD_ERR_DAMAGED && !overtaken) {
        warn_of_drop(old, name->text, "it was never completed");
    }
    if (code == CKPTD_ERR_DAMAGED || overtaken) {
        /* A stale daemon may still be adding files, so a failure here waits for the next time. */
        commit_discard(old->run, path_of(old).text, name->text, error);
        return CKPTD_OK;
    }
    TRY(code);
    if (!array_push(complete, found)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static ckptd_code find_complete_saves(const old_epoch *old, complete_saves *complete,
                                      ckptd_error *error)
{
    folder_items list;
    TRY(folder_list(&old->directory, &list, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < list.count; i++) {
        if (!is_save(&list.items[i])) {
            continue;
        }
        short_name name;
        snprintf(name.text, sizeof name.text, "%s", list.items[i].name);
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
static ckptd_code commit_complete_save(const old_epoch *old, const char *name, ckptd_error *error)
{
    folder save;
    commit_result result;
    ckptd_code code = folder_open_in(&old->directory, name, &save, error);
    if (code == CKPTD_OK) {
        code = commit_save(old->run, old->list, path_of(old).text, name, &save, &result, error);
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
static ckptd_code finish_names(const old_epoch *old, ckptd_error *error)
{
    TRY(folder_sync(old->run, error));
    const short_name path = path_of(old);
    const ckptd_hooks hooks = {.warn = old->hooks->warn, .user = old->hooks->user};
    return naming_finish_all(&(namer){old->run, old->list, path.text, &hooks}, old->number, error);
}

static ckptd_code commit_all(const old_epoch *old, const complete_saves *saves, ckptd_error *error)
{
    TRY(finish_names(old, error));
    for (size_t i = 0; i < saves->count; i++) {
        TRY(commit_complete_save(old, saves->items[i].name.text, error));
        TRY(finish_names(old, error));
    }
    return CKPTD_OK;
}

/* All deleting comes before any commit, which needs a little space. */
static ckptd_code settle_fenced(old_epoch *old, ckptd_error *error)
{
    ckptd_error ignored;
    complete_saves saves = {0};
    TRY(folder_open_in(old->run, path_of(old).text, &old->directory, error));
    trash_empty(old->run, &old->directory, &ignored);
    ckptd_code code = find_complete_saves(old, &saves, error);
    if (code == CKPTD_OK) {
        code = commit_all(old, &saves, error);
    }
    free(saves.items);
    folder_close(&old->directory);
    return code;
}

/* A daemon that was only stalled finds its save committed, or commits it first. */
static ckptd_code finish_abandoned(const old_epoch *old, uint64_t abandoned, ckptd_error *error)
{
    complete_saves saves = {0};
    ckptd_code code = find_complete_saves(old, &saves, error);
    if (code == CKPTD_OK && fingerprint(&old->directory, &(seen_saves){0}) == abandoned) {
        code = commit_all(old, &saves, error);
    }
    free(saves.items);
    return code;
}

/* Fences the epoch if its trainer is dead. */
static ckptd_code judge(old_epoch *old, uint64_t timeout_ms, ckptd_error *error)
{
    verdict found = {0};
    TRY(folder_open_in(old->run, path_of(old).text, &old->directory, error));
    ckptd_code code = await_daemon(&old->directory, timeout_ms, old->hooks, &found, error);
    if (code == CKPTD_OK && !found.trainer_is_dead && found.abandoned != 0) {
        code = finish_abandoned(old, found.abandoned, error);
    }
    if (code == CKPTD_ERR_UNSUPPORTED) { /* in an overlay's lower layer, which no job writes */
        found.trainer_is_dead = true;
        code = CKPTD_OK;
    }
    folder_close(&old->directory);
    TRY(code);
    old->is_fenced = found.trainer_is_dead;
    return old->is_fenced ? fence(old->run, old->number, old->hooks, error) : CKPTD_OK;
}

/* An epoch that has gone was settled by another job. */
static ckptd_code unless_gone(ckptd_code code, const folder *run, const old_epoch *old)
{
    return code == CKPTD_ERR_NOT_FOUND && folder_is_gone(run, path_of(old).text) ? CKPTD_OK : code;
}

static ckptd_code settle_all_fenced(const folder *run, catalog *list, const folder *pending,
                                    const ckptd_hooks *hooks, ckptd_error *error)
{
    numbers fenced = {0};
    ckptd_code code = list_numbered(pending, NAME_FENCED_SUFFIX, &fenced, error);
    for (size_t i = 0; code == CKPTD_OK && i < fenced.count; i++) {
        old_epoch old = {run, list, FOLDER_CLOSED, fenced.items[i], true, hooks};
        code = unless_gone(settle_fenced(&old, error), run, &old);
    }
    free(fenced.items);
    return code;
}

ckptd_code recovery_settle(const folder *run, catalog *list, const folder *pending,
                           uint64_t timeout_ms, const ckptd_hooks *hooks, uint64_t *standing,
                           ckptd_error *error)
{
    *standing = 0;
    numbers live = {0};
    ckptd_code code = list_numbered(pending, "", &live, error);
    for (size_t i = 0; code == CKPTD_OK && i < live.count; i++) {
        old_epoch old = {run, list, FOLDER_CLOSED, live.items[i], false, hooks};
        code = unless_gone(judge(&old, timeout_ms, error), run, &old);
        *standing += !old.is_fenced;
    }
    free(live.items);
    if (code != CKPTD_OK || settle_all_fenced(run, list, pending, hooks, error) != CKPTD_OK) {
        return error_prefix(error, SETTLING);
    }
    return CKPTD_OK;
}

/* The number that the name of an epoch's folder starts with, in any of its stages; else 0. */
static uint64_t number_in(const char *name, const char **stage)
{
    uint64_t number = 0;
    *stage = text_parse_count(name, &number);
    return *stage != NULL && name[0] != '0' ? number : 0;
}

ckptd_code recovery_find_highest(const folder *run, uint64_t *highest, ckptd_error *error)
{
    *highest = 0;
    folder pending;
    folder_items list = {0};
    ckptd_code code = folder_open_in(run, NAME_PENDING, &pending, error);
    if (code == CKPTD_OK) {
        code = folder_list(&pending, &list, error);
    }
    for (size_t i = 0; i < list.count; i++) {
        const char *stage = NULL;
        const uint64_t number = number_in(list.items[i].name, &stage);
        if (number > *highest && (stage[0] == '\0' || strcmp(stage, NAME_FENCED_SUFFIX) == 0)) {
            *highest = number;
        }
    }
    folder_items_free(&list);
    folder_close(&pending);
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

void recovery_sweep(const folder *run, const folder *pending, uint64_t own)
{
    ckptd_error ignored;
    folder_items list;
    if (folder_list(pending, &list, &ignored) != CKPTD_OK) {
        return;
    }
    for (size_t i = 0; i < list.count; i++) {
        const char *name = list.items[i].name;
        const char *stage = NULL;
        const uint64_t number = number_in(name, &stage);
        folder pruned;
        if (number != 0 && number < own && stage[0] == '.') {
            folder_remove(pending, name, &ignored);
        } else if (strcmp(name, NAME_PRUNED) == 0 &&
                   folder_open_in(pending, name, &pruned, &ignored) == CKPTD_OK) {
            trash_empty(run, &pruned, &ignored);
            folder_close(&pruned);
        }
    }
    folder_items_free(&list);
}

static ckptd_code fence_older(const folder *run, catalog *list, const folder *pending, uint64_t own,
                              const ckptd_hooks *hooks, ckptd_error *error)
{
    folder_items children;
    TRY(folder_list(pending, &children, error));
    bool has_older = false;
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        const char *stage = NULL;
        const uint64_t number = number_in(children.items[i].name, &stage);
        if (number == 0 || number >= own) {
            continue;
        }
        has_older = true;
        if (stage[0] == '\0') {
            code = fence(run, number, hooks, error);
        }
    }
    folder_items_free(&children);
    if (code != CKPTD_OK || !has_older) {
        return code;
    }
    catalog_free(list); /* the older job may have changed any name until now */
    TRY(settle_all_fenced(run, list, pending, hooks, error));
    recovery_sweep(run, pending, own);
    return CKPTD_OK;
}

ckptd_code recovery_take_over(const folder *run, catalog *list, uint64_t own,
                              const ckptd_hooks *hooks, ckptd_error *error)
{
    folder pending;
    TRY(folder_open_in(run, NAME_PENDING, &pending, error));
    const ckptd_code code = fence_older(run, list, &pending, own, hooks, error);
    folder_close(&pending);
    if (code != CKPTD_OK) {
        return error_prefix(error, SETTLING);
    }
    return CKPTD_OK;
}

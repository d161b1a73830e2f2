/* Each rank enters the save's folder, writes its part, and then polls:
 *
 *     rank 0:  all indexes are there -> commit (commit.c)
 *     others:  the folder is gone -> find the checkpoint in the run -> sync the run
 *
 * A rank fails the save if it cannot write its part, if another will never come (missing_ranks.c),
 * or if nothing in the folder changes for the timeout. It renames the folder to "<name>.failed",
 * empties it, and leaves the cause there for the others. If that rename fails, someone else may
 * have decided first, and then their outcome stands, be it a commit. */
#include "common/repo/rendezvous.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "common/repo/marker_file.h"
#include "common/repo/missing_ranks.h"
#include "common/util/clock.h"

#define FAILED_SUFFIX ".failed"
#define NAME_CAUSE ".cause" /* which no side file can be called */

enum {
    MAX_POLL_MS = 200,
    PROGRESS_CHECK_MS =
        250, /* between the dearer checks, for progress and for ranks that will not come */
    CAUSE_WAIT_MS = 1000
};

static short_name own_name(const rendezvous *place)
{
    return meta_folder_name(place->meta);
}

static short_name failed_name(const rendezvous *place)
{
    short_name name = own_name(place);
    const size_t length = strlen(name.text);
    snprintf(name.text + length, sizeof name.text - length, FAILED_SUFFIX);
    return name;
}

static bool exists(const folder *parent, const char *name)
{
    struct stat status;
    ckptd_error ignored;
    return folder_stat(parent, name, &status, &ignored) == CKPTD_OK;
}

static bool has_failed(const rendezvous *place)
{
    return exists(place->epoch, failed_name(place).text);
}

/* Whoever failed the save writes the cause a moment after the rename, if the disk lets it. */
static ckptd_code read_cause(const rendezvous *place, ckptd_error *error)
{
    const inner_path path = name_in(failed_name(place).text, NAME_CAUSE);
    cJSON *marker = NULL;
    for (const uint64_t began_ms = clock_ms();
         marker_file_read(place->epoch, path.text, &marker, error) != CKPTD_OK;
         clock_sleep_ms(10)) {
        if (clock_ms() - began_ms >= CAUSE_WAIT_MS) {
            return error_set(error, CKPTD_ERR_RANKS,
                             "another rank failed it: see that rank's error");
        }
    }
    json_in in = {CKPTD_ERR_RANKS, error, CKPTD_OK};
    const ckptd_code theirs = error_code_from_name(json_text(&in, marker, "code"));
    /* It is the other rank that was interrupted. */
    const ckptd_code code = theirs == CKPTD_ERR_INTERRUPTED ? CKPTD_ERR_RANKS : theirs;
    const uint64_t rank = json_count(&in, marker, "rank");
    error_format(error, code, "rank %u reports: %s", (unsigned)rank,
                 json_text(&in, marker, "message"));
    cJSON_Delete(marker);
    return code;
}

/* Side files are rank 0's. A draft may be anyone's, so it is left for the commit to remove. */
static bool is_own(const rendezvous *place, const char *name)
{
    const short_name index = name_index(place->rank);
    return strncmp(name, index.text, strcspn(index.text, ".")) == 0 ||
           (place->rank == 0 && name[0] != '.' && strncmp(name, "rank-", strlen("rank-")) != 0);
}

static ckptd_code remove_own(const rendezvous *place, const folder *save, ckptd_error *error)
{
    folder_items list;
    TRY(folder_list(save, &list, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < list.count; i++) {
        if (is_own(place, list.items[i].name)) {
            code = folder_remove(save, list.items[i].name, error);
        }
    }
    folder_items_free(&list);
    return code;
}

/* Other daemons that were still writing go on into the renamed folder. Each clears up after itself.
 */
static void clear_own(const rendezvous *place)
{
    ckptd_error ignored;
    folder failed;
    if (folder_open_in(place->epoch, failed_name(place).text, &failed, &ignored) != CKPTD_OK) {
        return;
    }
    remove_own(place, &failed, &ignored);
    folder_close(&failed);
}

/* Sets *decided if the directory shows an outcome, and returns that. */
static ckptd_code find_outcome(const rendezvous *place, bool *decided, commit_result *result,
                               ckptd_error *error)
{
    *decided = has_failed(place);
    if (*decided) {
        folder_remove(place->epoch, own_name(place).text, error); /* a latecomer's part */
        clear_own(place);
        return read_cause(place, error);
    }
    TRY(commit_find(place->run, place->list, place->meta, decided, result, error));
    if (*decided) {
        return folder_sync(place->run, error);
    }
    if (folder_is_gone(place->run, place->epoch_path)) { /* fenced, so no outcome will come */
        return error_errno(error, ENOENT, "%s/%s", place->run->path, place->epoch_path);
    }
    return CKPTD_OK;
}

/* A part that is whole may be committed at any moment, so an error must not pass for its absence.
 */
static ckptd_code find_in_epoch(const rendezvous *place, const char *name, bool *found,
                                ckptd_error *error)
{
    struct stat status;
    const ckptd_code code = folder_stat(place->epoch, name, &status, error);
    *found = code == CKPTD_OK;
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

ckptd_code rendezvous_enter(const rendezvous *place, folder *save, ckptd_error *error)
{
    assert(place->rank < place->meta->ranks);
    save->fd = -1;
    /* In this order, since either outcome takes the part away. */
    const inner_path own_index = name_in(own_name(place).text, name_index(place->rank).text);
    bool found = false;
    TRY(find_in_epoch(place, own_index.text, &found, error));
    if (!found) {
        TRY(find_in_epoch(place, failed_name(place).text, &found, error));
    }
    if (!found) {
        commit_result ignored;
        TRY(commit_find(place->run, place->list, place->meta, &found, &ignored, error));
    }
    if (found) {
        return CKPTD_OK;
    }
    TRY(folder_make_in(place->epoch, own_name(place).text, save, NULL, error));
    if (place->meta->is_capture) {
        return CKPTD_OK;
    }
    return remove_own(place, save, error); /* what a dead daemon left */
}

/* The folder stays, with the cause alone in it, so that a late rank does not wait. */
static void leave_cause(const rendezvous *place, const ckptd_error *cause)
{
    ckptd_error ignored;
    folder failed;
    folder_items list;
    if (folder_open_in(place->epoch, failed_name(place).text, &failed, &ignored) != CKPTD_OK) {
        return;
    }
    if (folder_list(&failed, &list, &ignored) == CKPTD_OK) {
        for (size_t i = 0; i < list.count; i++) {
            folder_remove(&failed, list.items[i].name, &ignored);
        }
        folder_items_free(&list);
    }
    json_out marker = json_begin();
    json_add_count(&marker, marker.root, "rank", place->rank);
    json_add_text(&marker, marker.root, "code", ckptd_code_name(cause->code));
    json_add_text(&marker, marker.root, "message", cause->message);
    marker_file_write(&failed, NAME_CAUSE, &marker, &ignored);
    folder_close(&failed);
}

/* With the folder gone, another rank has decided, and this node may be slow to show how. */
static ckptd_code await_outcome(const rendezvous *place, uint64_t wait_ms, bool *decided,
                                commit_result *result, ckptd_error *error)
{
    for (const uint64_t began_ms = clock_ms();; clock_sleep_ms(MAX_POLL_MS / 10)) {
        TRY(find_outcome(place, decided, result, error));
        if (*decided || clock_ms() - began_ms >= wait_ms) {
            return CKPTD_OK;
        }
        place->on_waiting(place->context);
    }
}

/* `error` is the cause. Returns the save's outcome. */
static ckptd_code declare_failure(const rendezvous *place, uint64_t wait_ms, commit_result *result,
                                  ckptd_error *error)
{
    assert(error->code != CKPTD_OK);
    const ckptd_error cause = *error;
    bool decided = false;
    const inner_path from = name_in(place->epoch_path, own_name(place).text);
    const inner_path to = name_in(place->epoch_path, failed_name(place).text);
    ckptd_code renaming = CKPTD_ERR_RANKS; /* another rank was first */
    if (!has_failed(place)) {
        renaming = folder_rename(place->run, from.text, to.text, error);
    }
    if (renaming == CKPTD_OK) {
        leave_cause(place, &cause);
    } else if (has_failed(place)) {
        return find_outcome(place, &decided, result, error);
    } else if (place->rank != 0) {
        /* Rank 0 may have committed it just now. Rank 0's own failure, as of its sync, stands. */
        const ckptd_code outcome = await_outcome(
            place, renaming == CKPTD_ERR_NOT_FOUND ? wait_ms : 0, &decided, result, error);
        if (decided) {
            return outcome;
        }
    }
    *error = cause;
    return error_code(error);
}

ckptd_code rendezvous_fail(const rendezvous *place, commit_result *result, ckptd_error *error)
{
    folder save; /* to rename, in case this rank is the first and did not get that far */
    ckptd_error ignored;
    rendezvous_enter(place, &save, &ignored);
    folder_close(&save);
    return declare_failure(place, 0, result, error);
}

static ckptd_code commit(const rendezvous *place, commit_result *result, ckptd_error *error)
{
    assert(place->rank == 0);
    folder save;
    TRY(folder_open_in(place->epoch, own_name(place).text, &save, error));
    ckptd_code code = CKPTD_OK;
    if (place->write_last_part != NULL) {
        code = place->write_last_part(place->context, &save, error);
    }
    if (code == CKPTD_OK) {
        code = commit_save(place->run, place->list, place->epoch_path, own_name(place).text, &save,
                           result, error);
    }
    folder_close(&save);
    return code;
}

typedef struct wait_state {
    uint64_t began_ms;
    uint64_t checked_ms; /* for progress */
    uint64_t changed_ms;
    uint64_t fingerprint;
} wait_state;

/* Fails if the wait should end. `written` is NULL if the folder cannot be seen. */
static ckptd_code check_progress(const rendezvous *place, wait_state *waiting,
                                 const rank_set *written, ckptd_error *error)
{
    const uint64_t now_ms = clock_ms();
    if (now_ms - waiting->checked_ms <
        size_min(PROGRESS_CHECK_MS + place->meta->ranks, place->timeout_ms)) {
        return CKPTD_OK;
    }
    const uint64_t fingerprint = rank_set_fingerprint(place->epoch, own_name(place).text);
    if (fingerprint != waiting->fingerprint) {
        waiting->fingerprint = fingerprint;
        waiting->changed_ms = now_ms;
    }
    waiting->checked_ms = now_ms;
    const bool lacks_parts = written != NULL && written->missing > 0;
    if (lacks_parts) {
        TRY(missing_ranks_check(place->epoch, place->meta, written, error));
    }
    if (now_ms - waiting->changed_ms < place->timeout_ms) {
        return CKPTD_OK;
    }
    const double quiet_s = (double)(now_ms - waiting->changed_ms) / 1000;
    if (lacks_parts) {
        return error_set(error, CKPTD_ERR_RANKS,
                         "after %.1f s there is still no part from %s, of %u. Every rank must call "
                         "save with the same step",
                         quiet_s, rank_set_describe(written, false).text, place->meta->ranks);
    }
    return error_set(error, CKPTD_ERR_RANKS,
                     "after %.1f s, rank 0's daemon has still not committed it", quiet_s);
}

/* Searching the run for the outcome is dear. While the save's folder is there, it is done only on a
 * sign that this folder is a latecomer's, and now and then. */
static bool may_be_decided(const rendezvous *place, const wait_state *waiting,
                           const rank_set *written)
{
    return has_failed(place) || !exists(place->run, place->epoch_path) ||
           !written->present[place->rank] || clock_ms() - waiting->checked_ms >= PROGRESS_CHECK_MS;
}

/* It sets *decided with the outcome; a failure without that is this rank's to declare. */
static ckptd_code poll_once(const rendezvous *place, wait_state *waiting, bool *decided,
                            commit_result *result, ckptd_error *error)
{
    *decided = false;
    rank_set written;
    ckptd_code code =
        rank_set_read(place->epoch, own_name(place).text, place->meta->ranks, &written, error);
    const bool is_visible = code == CKPTD_OK;
    if (code == CKPTD_ERR_NOT_FOUND || (is_visible && may_be_decided(place, waiting, &written))) {
        code = find_outcome(place, decided, result, error);
    }
    if (code != CKPTD_OK || *decided) {
        goto done;
    }
    if (is_visible && written.missing == 0 && place->rank == 0) {
        code = commit(place, result, error);
        *decided = code == CKPTD_OK;
    } else {
        code = check_progress(place, waiting, is_visible ? &written : NULL, error);
    }
done:
    rank_set_free(&written);
    return code;
}

ckptd_code rendezvous_conclude(const rendezvous *place, commit_result *result, ckptd_error *error)
{
    assert(place->rank < place->meta->ranks);
    const uint64_t now_ms = clock_ms();
    wait_state waiting = {.began_ms = now_ms, .checked_ms = now_ms, .changed_ms = now_ms};
    for (;;) {
        bool decided = false;
        const ckptd_code code = poll_once(place, &waiting, &decided, result, error);
        if (decided) {
            return code;
        }
        if (code != CKPTD_OK) {
            const uint64_t quiet_ms = size_min(clock_ms() - waiting.changed_ms, place->timeout_ms);
            return declare_failure(place, place->timeout_ms - quiet_ms, result, error);
        }
        place->on_waiting(place->context);
        /* Many ranks poll less often, so that the filesystem's load stays about the same. */
        const uint64_t pause_ms = (clock_ms() - waiting.began_ms) / 8 + 1 + place->meta->ranks / 8;
        clock_sleep_ms(size_min(pause_ms, MAX_POLL_MS + place->meta->ranks));
    }
}

#include "common/repo/rendezvous.h"

#include <stdio.h>
#include <string.h>

#include "common/repo/marker_file.h"
#include "common/repo/missing_ranks.h"
#include "common/util/clock.h"

#define FAILED_SUFFIX ".failed"
#define NAME_CAUSE ".cause" /* which no side file can be called */

enum {
    MAX_POLL_MS = 200,
    LOOK_MS = 250, /* between the dearer looks, for progress and for ranks that will not come */
    CAUSE_PATIENCE_MS = 1000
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

/* Whoever failed the save writes the cause a moment after the rename, if the disk lets it. */
static ckptd_code read_cause(const rendezvous *place, ckptd_error *error)
{
    const inner_path path = name_in(failed_name(place).text, NAME_CAUSE);
    cJSON *note = NULL;
    for (const uint64_t began_ms = clock_ms();
         marker_file_read(place->epoch, path.text, &note, error) != CKPTD_OK; clock_sleep_ms(10)) {
        if (clock_ms() - began_ms >= CAUSE_PATIENCE_MS) {
            return error_set(error, CKPTD_ERR_RANKS,
                             "another rank failed it: see that rank's error");
        }
    }
    json_in in = {CKPTD_ERR_RANKS, error, CKPTD_OK};
    const ckptd_code code = error_code_from_name(json_text(&in, note, "code"));
    const uint64_t rank = json_count(&in, note, "rank");
    error_format(error, code, "rank %u reports: %s", (unsigned)rank,
                 json_text(&in, note, "message"));
    cJSON_Delete(note);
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
static ckptd_code look_up(const rendezvous *place, bool *decided, commit_result *result,
                          ckptd_error *error)
{
    *decided = exists(place->epoch, failed_name(place).text);
    if (*decided) {
        folder_remove(place->epoch, own_name(place).text, error); /* a latecomer's part */
        clear_own(place);
        return read_cause(place, error);
    }
    TRY(commit_find(place->run, place->meta, decided, result, error));
    struct stat status;
    return *decided ? folder_sync(place->run, error)
                    : folder_stat(place->run, place->epoch_path, &status, error);
}

/* A part that is whole may be committed at any moment, so an error must not pass for its absence.
 */
static ckptd_code probe(const rendezvous *place, const char *name, bool *found, ckptd_error *error)
{
    struct stat status;
    const ckptd_code code = *found ? CKPTD_OK : folder_stat(place->epoch, name, &status, error);
    *found = code == CKPTD_OK;
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

ckptd_code rendezvous_enter(const rendezvous *place, folder *save, ckptd_error *error)
{
    save->fd = -1;
    bool found = false;
    commit_result ignored;
    /* In this order, since either outcome takes the part away. */
    TRY(probe(place, name_in(own_name(place).text, name_index(place->rank).text).text, &found,
              error));
    TRY(probe(place, failed_name(place).text, &found, error));
    TRY(found ? CKPTD_OK : commit_find(place->run, place->meta, &found, &ignored, error));
    if (found) {
        return CKPTD_OK;
    }
    TRY(folder_make_in(place->epoch, own_name(place).text, save, NULL, error));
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
    json_out note = json_begin();
    json_add_count(&note, note.root, "rank", place->rank);
    json_add_text(&note, note.root, "code", ckptd_code_name(cause->code));
    json_add_text(&note, note.root, "message", cause->message);
    marker_file_write(&failed, NAME_CAUSE, &note, &ignored);
    folder_close(&failed);
}

/* With the folder gone, another rank has decided, and this node may be slow to show how. */
static ckptd_code await_outcome(const rendezvous *place, uint64_t patience_ms, bool *decided,
                                commit_result *result, ckptd_error *error)
{
    for (const uint64_t began_ms = clock_ms();; clock_sleep_ms(MAX_POLL_MS / 10)) {
        TRY(look_up(place, decided, result, error));
        if (*decided || clock_ms() - began_ms >= patience_ms) {
            return CKPTD_OK;
        }
        place->on_waiting(place->context);
    }
}

static ckptd_code fail(const rendezvous *place, uint64_t patience_ms, commit_result *result,
                       ckptd_error *error)
{
    const ckptd_error cause = *error;
    const inner_path from = name_in(place->epoch_path, own_name(place).text);
    const inner_path to = name_in(place->epoch_path, failed_name(place).text);
    bool decided = false;
    const ckptd_code code = exists(place->epoch, failed_name(place).text)
                                ? CKPTD_ERR_RANKS
                                : folder_rename(place->run, from.text, to.text, error);
    if (code == CKPTD_OK) {
        leave_cause(place, &cause);
    } else if (exists(place->epoch, failed_name(place).text)) {
        return look_up(place, &decided, result, error);
    } else if (place->rank != 0) {
        /* Rank 0 may have committed it just now. Rank 0's own failure, as of its sync, stands. */
        const ckptd_code outcome = await_outcome(
            place, code == CKPTD_ERR_NOT_FOUND ? patience_ms : 0, &decided, result, error);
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
    return fail(place, 0, result, error);
}

static ckptd_code commit(const rendezvous *place, commit_result *result, ckptd_error *error)
{
    folder save;
    TRY(folder_open_in(place->epoch, own_name(place).text, &save, error));
    const ckptd_code code =
        commit_save(place->run, place->epoch_path, own_name(place).text, &save, result, error);
    folder_close(&save);
    return code;
}

typedef struct vigil {
    uint64_t began_ms;
    uint64_t looked_ms;
    uint64_t changed_ms;
    uint64_t fingerprint;
} vigil;

/* Fails if the wait should end. `called` is NULL if the folder cannot be seen. */
static ckptd_code check_patience(const rendezvous *place, vigil *watch, const rank_set *called,
                                 ckptd_error *error)
{
    const uint64_t now_ms = clock_ms();
    if (now_ms - watch->looked_ms < size_min(LOOK_MS + place->meta->ranks, place->timeout_ms)) {
        return CKPTD_OK;
    }
    const uint64_t fingerprint = rank_set_fingerprint(place->epoch, own_name(place).text);
    watch->changed_ms = fingerprint == watch->fingerprint ? watch->changed_ms : now_ms;
    watch->fingerprint = fingerprint;
    watch->looked_ms = now_ms;
    const double quiet_s = (double)(now_ms - watch->changed_ms) / 1000;
    const bool is_late = now_ms - watch->changed_ms >= place->timeout_ms;
    if (called != NULL && called->missing > 0) {
        TRY(missing_ranks_check(place->epoch, place->meta, called, error));
        return !is_late
                   ? CKPTD_OK
                   : error_set(error, CKPTD_ERR_RANKS,
                               "after %.1f s there is still no part from %s, of %u. Every rank "
                               "must call save with the same step",
                               quiet_s, rank_set_describe(called, false).text, place->meta->ranks);
    }
    return !is_late
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_RANKS,
                           "after %.1f s, rank 0's daemon has still not committed it", quiet_s);
}

/* One look. It sets *decided with the outcome; a failure without it is this rank's to declare. */
static ckptd_code look(const rendezvous *place, vigil *watch, bool *decided, commit_result *result,
                       ckptd_error *error)
{
    *decided = false;
    rank_set called;
    ckptd_code code =
        rank_set_read(place->epoch, own_name(place).text, place->meta->ranks, &called, error);
    const bool is_seen = code == CKPTD_OK;
    if (code == CKPTD_ERR_NOT_FOUND ||
        (is_seen &&
         (exists(place->epoch, failed_name(place).text) || !exists(place->run, place->epoch_path) ||
          !called.present[place->rank] || clock_ms() - watch->looked_ms >= LOOK_MS))) {
        code = look_up(place, decided, result, error);
    }
    if (code == CKPTD_OK && !*decided && is_seen && called.missing == 0 && place->rank == 0) {
        code = commit(place, result, error);
        *decided = code == CKPTD_OK;
    } else if (code == CKPTD_OK && !*decided) {
        code = check_patience(place, watch, is_seen ? &called : NULL, error);
    }
    rank_set_free(&called);
    return code;
}

ckptd_code rendezvous_conclude(const rendezvous *place, commit_result *result, ckptd_error *error)
{
    const uint64_t now_ms = clock_ms();
    vigil watch = {now_ms, now_ms, now_ms, 0};
    for (;;) {
        bool decided = false;
        const ckptd_code code = look(place, &watch, &decided, result, error);
        if (decided) {
            return code;
        }
        if (code != CKPTD_OK) {
            const uint64_t quiet_ms = size_min(clock_ms() - watch.changed_ms, place->timeout_ms);
            return fail(place, place->timeout_ms - quiet_ms, result, error);
        }
        place->on_waiting(place->context);
        /* Many ranks look less often, so that the filesystem's load stays about the same. */
        const uint64_t pause_ms = (clock_ms() - watch.began_ms) / 8 + 1 + place->meta->ranks / 8;
        clock_sleep_ms(size_min(pause_ms, MAX_POLL_MS + place->meta->ranks));
    }
}

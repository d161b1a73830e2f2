#include "tests/crash/syncs.h"

#include <string.h>

#include "common/format/names.h"

static const sync_role roles[SYNC_KIND_COUNT] = {
    [SYNC_PACK] = {"a pack", false},
    [SYNC_SIDE_FILE] = {"a side file", false},
    [SYNC_INDEX] = {"the index", false},
    [SYNC_MANIFEST] = {"the manifest", false},
    [SYNC_SAVE_BEFORE_INDEX] = {"the save's folder before the index is named", true},
    [SYNC_SAVE_BEFORE_MANIFEST] = {"the save's folder before the manifest is named", true},
    [SYNC_SAVE_BEFORE_COMMIT] = {"the save's folder before the commit", false},
    [SYNC_RUN_ID] = {"the run's id", false},
    [SYNC_SECOND_COPY] = {"the copy for a second name", false},
    [SYNC_INTENT] = {"an intent", false},
    [SYNC_RUN_AFTER_ID] = {"the run after its id is stored", true},
    [SYNC_RUN_AFTER_NAME] = {"the run after a folder changes its name", false},
    [SYNC_RUN_AFTER_COMMIT] = {"the run after a commit", false},
    [SYNC_RUN_AFTER_LABEL] = {"the run after a label moves", false},
    [SYNC_RUN_AFTER_UNLABEL] = {"the run after a label goes", false},
    [SYNC_RUN_AFTER_TRASH] = {"the run after a checkpoint goes", false},
    [SYNC_RUN_IN_RECOVERY] = {"the run in recovery", false},
    [SYNC_NEW_EPOCH] = {"a new epoch", false},
    [SYNC_ABOVE_RUN] = {"the folders above the run", false},
};

const sync_role *syncs_role(sync_kind kind)
{
    return &roles[kind];
}

static const event *creation_of(const trace *log, int node)
{
    const event *each = log->events;
    while (each->node != node) {
        each++;
    }
    return each;
}

/* The nearest rename from `at` in the given direction, or NULL. */
static const event *rename_near(const trace *log, uint32_t at, int direction)
{
    for (uint32_t i = at; i < log->count; i += (uint32_t)direction) {
        if (log->events[i].kind == EVENT_RENAME) {
            return &log->events[i];
        }
    }
    return NULL;
}

static bool names(const event *call, const char *part)
{
    return call != NULL && strstr(call->name, part) != NULL;
}

static sync_kind classify_run(const trace *log, uint32_t at)
{
    const event *sync = &log->events[at];
    const event *before = rename_near(log, at, -1);
    if (before == NULL) {
        return SYNC_NEW_EPOCH;
    }
    if (sync->by == SIDE_CLIENT) {
        return SYNC_RUN_IN_RECOVERY;
    }
    const bool is_label = creation_of(log, before->node)->kind == EVENT_LINK;
    if (names(before, NAME_RUN_ID)) {
        return SYNC_RUN_AFTER_ID;
    }
    if (before->from == sync->node && before->folder == sync->node) {
        return SYNC_RUN_AFTER_NAME;
    }
    if (before->folder == sync->node) {
        return is_label ? SYNC_RUN_AFTER_LABEL : SYNC_RUN_AFTER_COMMIT;
    }
    return is_label ? SYNC_RUN_AFTER_UNLABEL : SYNC_RUN_AFTER_TRASH;
}

sync_kind syncs_classify(const trace *log, uint32_t at)
{
    if (log->events[at].node == 0) {
        return SYNC_ABOVE_RUN;
    }
    const event *made = creation_of(log, log->events[at].node);
    const event *next = rename_near(log, at, 1);
    if (names(made, "second") ||
        (made->folder != 0 && names(creation_of(log, made->folder), "second"))) {
        return SYNC_SECOND_COPY;
    }
    if (made->kind == EVENT_FILE && names(next, NAME_RUN_ID)) {
        return SYNC_RUN_ID;
    }
    if (made->kind == EVENT_FILE && names(made, ".draft-")) {
        return names(next, NAME_MANIFEST) ? SYNC_MANIFEST : SYNC_INDEX;
    }
    if (made->kind == EVENT_FILE || made->kind == EVENT_SHARE) {
        return names(made, ".pack") ? SYNC_PACK : SYNC_SIDE_FILE;
    }
    if (made->folder == 0) {
        return classify_run(log, at);
    }
    if (names(made, NAME_PENDING)) {
        return SYNC_NEW_EPOCH;
    }
    if (names(creation_of(log, made->folder), NAME_PENDING)) {
        return SYNC_INTENT;
    }
    return names(next, ".jsonl")        ? SYNC_SAVE_BEFORE_INDEX
           : names(next, NAME_MANIFEST) ? SYNC_SAVE_BEFORE_MANIFEST
                                        : SYNC_SAVE_BEFORE_COMMIT;
}

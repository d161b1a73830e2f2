/* Tells the syncs in a trace apart, by what they sync and by the calls around them. */
#ifndef CKPTD_TESTS_CRASH_SYNCS_H
#define CKPTD_TESTS_CRASH_SYNCS_H

#include "tests/crash/control.h"

typedef enum sync_kind {
    SYNC_PACK,
    SYNC_SIDE_FILE,
    SYNC_INDEX,
    SYNC_MANIFEST,
    SYNC_SAVE_BEFORE_INDEX,
    SYNC_SAVE_BEFORE_MANIFEST,
    SYNC_SAVE_BEFORE_COMMIT,
    SYNC_RUN_ID,
    SYNC_SECOND_COPY,
    SYNC_INTENT,
    SYNC_RUN_AFTER_ID,
    SYNC_RUN_AFTER_NAME,
    SYNC_RUN_AFTER_COMMIT,
    SYNC_RUN_AFTER_LABEL,
    SYNC_RUN_AFTER_UNLABEL,
    SYNC_RUN_AFTER_TRASH,
    SYNC_RUN_IN_RECOVERY,
    SYNC_NEW_EPOCH,
    SYNC_ABOVE_RUN,
    SYNC_KIND_COUNT
} sync_kind;

typedef struct sync_role {
    const char *name;
    bool is_spare; /* with one rank, something else makes up for its absence */
} sync_role;

const sync_role *syncs_role(sync_kind kind);
sync_kind syncs_classify(const trace *log, uint32_t at);

#endif

/* A recorded life of a trainer, to which the sandbox can be set back at any point. */
#ifndef CKPTD_TESTS_CRASH_HISTORY_H
#define CKPTD_TESTS_CRASH_HISTORY_H

#include "tests/crash/control.h"

typedef struct history {
    trace log;
    record promised;
    uint32_t first; /* the events before this one are those of an earlier life */
} history;

/* The moments of a death that leave recovery the most to do. */
typedef enum wreck {
    WRECK_MID_PACK, /* or between a capture's files */
    WRECK_BEFORE_COMMIT,
    WRECK_BEFORE_SYNC,
    WRECK_BEFORE_DELETING,
    WRECK_COUNT
} wreck;

/* Traces `life` on the sandbox as it is. */
bool history_record(history *made, bool (*life)(void));

/* Sets disk, trace and record to what a crash after `count` events leaves; see model.h. */
bool history_crash(const history *past, uint32_t count, unsigned chosen);

/* The same, for a kill at that moment of a workload that trains or captures. */
bool history_wreck(const history *training, wreck moment);

#endif

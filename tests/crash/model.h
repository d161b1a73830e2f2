/* What a disk may hold after power loss, worked out from a trace.
 *
 * A write or a change of size is safe once its file is synced, and an entry once its folder is. A
 * rename is atomic, and safe once either of its folders is synced. Of all else, each call may be
 * kept or dropped whatever became of the others, and a write may be torn. */
#ifndef CKPTD_TESTS_CRASH_MODEL_H
#define CKPTD_TESTS_CRASH_MODEL_H

#include "tests/crash/control.h"

/* What becomes of the calls that are not safe. Higher values are seeds for random choices. */
typedef enum fate {
    FATE_KEEP_ALL, /* as after a kill */
    FATE_DROP_ALL,
    FATE_KEEP_ENTRIES,
    FATE_KEEP_RENAMES,
    FATE_KEEP_LAST,
    FATE_RANDOM
} fate;

/* Works out the disk after the first `count` events, and returns a hash of it. */
uint64_t model_crash(const trace *log, uint32_t count, unsigned chosen);

/* Replaces the sandbox's disk with that one, and points the shared trace's nodes at it. */
bool model_write_disk(void);

#endif

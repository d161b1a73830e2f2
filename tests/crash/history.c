#include "tests/crash/history.h"

#include <string.h>

#include "tests/crash/model.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/workload.h"

bool history_record(history *made, bool (*life)(void))
{
    made->first = shared->log.count;
    shared->tracing = true;
    const bool fine = sandbox_run_trainer(life);
    sandbox_heal();
    control_lock();
    shared->tracing = false;
    made->log = shared->log;
    made->promised = shared->promised;
    control_unlock();
    return fine;
}

bool history_crash(const history *past, uint32_t count, unsigned chosen)
{
    trace *log = &shared->log;
    log->count = count;
    log->data_bytes = past->log.data_bytes;
    memcpy(log->events, past->log.events, count * sizeof *log->events);
    memcpy(log->data, past->log.data, log->data_bytes);
    shared->promised = past->promised;
    record_rewind(&shared->promised, count);
    model_crash(&past->log, count, chosen);
    return model_write_disk();
}

/* The nearest such event from `start` in the given direction, or log->count. */
static uint32_t find(const trace *log, uint32_t start, int direction, event_kind kind,
                     const char *name)
{
    for (uint32_t i = start; i < log->count; i += (uint32_t)direction) {
        if (log->events[i].kind == kind && strstr(log->events[i].name, name) != NULL) {
            return i;
        }
    }
    return log->count;
}

bool history_wreck(const history *training, wreck moment)
{
    const trace *log = &training->log;
    const uint32_t commit = find(log, 0, 1, EVENT_RENAME, WORKLOAD_BUSIEST);
    uint32_t writing = find(log, commit, -1, EVENT_FILE, ".pack");
    if (writing == log->count) {
        writing = find(log, commit, -1, EVENT_RENAME, ".safetensors");
    }
    const uint32_t counts[WRECK_COUNT] = {[WRECK_MID_PACK] = writing + 1,
                                          [WRECK_BEFORE_COMMIT] = commit,
                                          [WRECK_BEFORE_SYNC] = commit + 1,
                                          [WRECK_BEFORE_DELETING] =
                                              find(log, commit + 1, 1, EVENT_RENAME, "-step-") + 1};
    EXPECT(counts[moment] < log->count, "the trace lacks moment %d", moment);
    return history_crash(training, counts[moment], FATE_KEEP_ALL);
}

/* Observes the sessions, and enters what happens in each run's stats and the daemon's totals.
 * Status and metrics are made from that. */
#ifndef CKPTD_DAEMON_MONITOR_RECORDER_H
#define CKPTD_DAEMON_MONITOR_RECORDER_H

#include "daemon/monitor/prometheus.h"
#include "daemon/monitor/run_stats.h"
#include "daemon/session/session.h"

typedef struct recorded_session {
    TAILQ_ENTRY(recorded_session) link;
    const session *source;
    run_stats *stats;
    uint64_t generation; /* its number in those */
    /* The newest that the trainer has told. */
    uint64_t accepted_sequence;
    uint64_t busy_waits;
    uint64_t saves_skipped;
} recorded_session;

typedef struct recorder {
    TAILQ_HEAD(, recorded_session) sessions; /* oldest first */
    size_t session_count;
    run_stats_list runs;
    uint64_t version; /* rises with news that an alert may be waiting for */

    /* Since the daemon started. */
    uint64_t saves_durable;
    uint64_t saves_failed;
    uint64_t written_bytes; /* by saves that are over */
    histogram stalls;
    histogram times_to_durable;
} recorder;

void recorder_init(recorder *self);

/* All sessions must have ended. */
void recorder_destroy(recorder *self);

/* For each new session, before its first event. */
ckptd_code recorder_add_session(recorder *self, const session *source, ckptd_error *error);

void recorder_observe(recorder *self, const session_event *event);

/* A save that could not even be queued. `step` is -1 if it is not known. */
void recorder_refusal(recorder *self, const session *source, uint64_t sequence, int64_t step,
                      const ckptd_error *cause);

/* What only the trainer knows. */
void recorder_report(recorder *self, const session *source, const report_request *told);

/* The daemon has begun to drain. */
void recorder_stopping(recorder *self);

/* How monitors see the end of a session. */
run_stats_ending recorder_ending_of(const session *ended);

/* Raw bytes written, with those of the saves under way. */
uint64_t recorder_run_bytes(const run_stats *stats);
uint64_t recorder_daemon_bytes(const recorder *self);

#endif

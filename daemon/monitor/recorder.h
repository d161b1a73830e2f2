/* Enters what happens to a run in its record and the daemon's totals, and tells the watchers. */
#ifndef CKPTD_DAEMON_MONITOR_RECORDER_H
#define CKPTD_DAEMON_MONITOR_RECORDER_H

#include "daemon/session/session.h"

/* A trainer has attached, for the first time or again. */
void recorder_opened(run *self);
/* It has left the server's list. */
void recorder_ended(run *self);

void recorder_staged(run *self, const save *work);
void recorder_outcome(run *self, const save *work);

/* A save that could not even be queued. `step` is -1 if it is not known. */
void recorder_refusal(run *self, uint64_t sequence, int64_t step, const ckptd_error *cause);

/* The trainer's own counts, which come with "save" and "report". */
void recorder_counts(run *self, json_in *in, const cJSON *message);

/* {"op":"report"} */
ckptd_code recorder_report(run *self, const cJSON *message, ckptd_error *error);

/* Raw bytes written, with those of the saves under way. */
uint64_t recorder_run_bytes(const run_record *facts);
uint64_t recorder_daemon_bytes(const server *owner);

#endif

/* What only the trainer knows, and tells the daemon for its monitors: stalls, steps that are
 * accepted but still on a device, and failures that no daemon saw. It only keeps the record, and
 * never allocates. All of it needs the lock. */
#ifndef CKPTD_LIB_LEDGER_TRAINER_REPORT_H
#define CKPTD_LIB_LEDGER_TRAINER_REPORT_H

#include "proto/requests.h"

#define TRAINER_REPORT_MAX_STALLS 64

/* What saving has cost the trainer, as in ckptd_stats. Whoever waits adds to it. */
typedef struct stall_totals {
    uint64_t last_stall_ns;
    uint64_t total_stall_ns;
    uint64_t busy_waits;
    uint64_t busy_wait_ns;
    uint64_t saves_skipped;
    uint64_t saves_windowed;
} stall_totals;

/* Zeroed, there is nothing to tell. */
typedef struct trainer_report {
    stall_totals totals;
    bool has_crashed; /* it is told with the close */

    bool has_news;
    uint64_t accepted_sequence; /* 0 for none */
    int64_t accepted_step;
    uint64_t stalls_us[TRAINER_REPORT_MAX_STALLS]; /* later ones are lost while no daemon listens */
    size_t stall_count;
    uint64_t failure_count;
    /* Of the newest failure. */
    uint64_t failed_sequence;
    int64_t failed_step;
    ckptd_error failure;
} trainer_report;

void trainer_report_accepted(trainer_report *self, uint64_t sequence, int64_t step);

/* Once for each call of save, whatever came of it. */
void trainer_report_stall(trainer_report *self, uint64_t stall_ns);

/* For a save that was never accepted, `sequence` is the last one's that was. */
void trainer_report_failure(trainer_report *self, uint64_t sequence, int64_t step,
                            const ckptd_error *cause);

/* Moves the news into `request`, which points into `self` until the next stall. */
void trainer_report_take(trainer_report *self, report_request *request);

#endif

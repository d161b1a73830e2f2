/* What only the trainer knows, and tells the daemon for its monitors: stalls, steps that are
 * accepted but still on a device, and failures that no daemon saw. All of it needs the handle's
 * mutex, and none of it allocates or waits on the caller's thread. */
#ifndef CKPTD_LIB_LEDGER_TRAINER_REPORT_H
#define CKPTD_LIB_LEDGER_TRAINER_REPORT_H

#include "common/util/buffer.h"

#define TRAINER_REPORT_MAX_STALLS 64

/* Zeroed, there is nothing to tell. */
typedef struct untold {
    bool has_news;
    bool has_crashed;           /* it is told with the close */
    uint64_t accepted_sequence; /* 0 for none */
    int64_t accepted_step;
    uint64_t stalls_us[TRAINER_REPORT_MAX_STALLS]; /* later ones are lost while no daemon listens */
    size_t stall_count;
    uint64_t failure_count;
    /* Of the newest failure. */
    uint64_t failed_sequence;
    int64_t failed_step;
    ckptd_error failure;
} untold;

void trainer_report_accepted(ckptd *handle, uint64_t sequence, int64_t step);

/* Once for each call of save, whatever came of it. */
void trainer_report_stall(ckptd *handle, uint64_t stall_ns);

/* For a save that was never accepted, `sequence` is the last one's that was. */
void trainer_report_failure(ckptd *handle, uint64_t sequence, int64_t step,
                            const ckptd_error *cause);

/* For the link's thread. */
bool trainer_report_is_due(const ckptd *handle);
void trainer_report_compose(ckptd *handle, buffer *output);

#endif

/* All that the daemon does to one run's directory. Every call may block for as long as the disk
 * does, so they run on the run's own thread, one at a time. */
#ifndef CKPTD_DAEMON_SESSION_JOB_RUNNER_H
#define CKPTD_DAEMON_SESSION_JOB_RUNNER_H

#include "daemon/pipeline/dedup.h"
#include "daemon/pipeline/encode_pool.h"
#include "daemon/session/job.h"
#include "proto/message.h"

typedef struct disk {
    encode_pool *shared;
    folder run;
    int live_fd; /* the epoch's lock; the next job waits until it is closed */
    uint64_t epoch_number;
    token writer;
    uint32_t rank;
    uint32_t ranks;

    folder epoch;       /* opened by the first save */
    bool lock_released; /* while a dead trainer's save awaits the other ranks */
    pool *io;
    dedup_history reusable;
    int64_t highest_step; /* of which it has written a part, or -1 */
    slot_map_view views[MESSAGE_MAX_SLOTS];
} disk;

/* Makes the save durable, then moves the checkpoints that retention lets go out of sight. Or it
 * carries out the removal. The outcome is left in the save. */
void job_runner_save(disk *self, save *work);

/* Deletes what job_runner_save moved out of sight. */
ckptd_code job_runner_tidy(disk *self, ckptd_error *error);

/* Lets go of the client's memory, which is mapped again when it is next needed. */
void job_runner_drop_slots(disk *self);

/* `for_good` unless the client may go on with another daemon. */
void job_runner_close(disk *self, bool for_good);

#endif

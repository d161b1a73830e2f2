/* All that the daemon does to one run's directory. Every call may block for as long as the disk
 * does, so they run on the run's own thread, one at a time. */
#ifndef CKPTD_DAEMON_DISK_H
#define CKPTD_DAEMON_DISK_H

#include "daemon/compute.h"
#include "daemon/reuse.h"
#include "daemon/save.h"
#include "proto/wire/message.h"

typedef struct disk {
    compute *shared;
    folder run;
    int live_fd; /* the epoch's lock; the next job waits until it is closed */
    uint64_t epoch_number;
    token writer;
    uint32_t rank;
    uint32_t ranks;

    folder epoch;       /* opened by the first save */
    bool lock_released; /* while a dead trainer's save awaits the other ranks */
    pool *io;
    reuse_memory reusable;
    int64_t highest_step; /* of which it has written a part, or -1 */
    slot_view views[MESSAGE_MAX_SLOTS];
} disk;

/* Makes the save durable, then moves the checkpoints that retention lets go out of sight. Or it
 * carries out the removal. The outcome is left in the save. */
void disk_save(disk *self, save *work);

/* Deletes what disk_save moved out of sight. */
ckptd_code disk_tidy(disk *self, ckptd_error *error);

/* Lets go of the client's memory, which is mapped again when it is next needed. */
void disk_drop_slots(disk *self);

/* `for_good` unless the client may go on with another daemon. */
void disk_close(disk *self, bool for_good);

#endif

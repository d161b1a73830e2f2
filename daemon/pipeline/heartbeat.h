/* The signs of life of a save that writes nothing for now, because it reads back or is held to a
 * rate. The trainer and systemd hear of the count. Other ranks and the next job see the times of
 * the files in the save's folder. */
#ifndef CKPTD_DAEMON_PIPELINE_HEARTBEAT_H
#define CKPTD_DAEMON_PIPELINE_HEARTBEAT_H

#include <stdatomic.h>

#include "common/fs/file.h"

/* The file is touched at most this often. */
#define HEARTBEAT_INTERVAL_MS 100

typedef struct heartbeat {
    _Atomic uint64_t *count;
    const file *to_touch; /* open, in the save's folder */
    _Atomic uint64_t touched_ms;
} heartbeat;

/* For any thread that may wait for the disk. */
void heartbeat_send(heartbeat *alive);

#endif

/* The cap on the rate of writing, and the signs of life of a save that writes nothing for now. */
#ifndef CKPTD_DAEMON_PIPELINE_RATE_LIMIT_H
#define CKPTD_DAEMON_PIPELINE_RATE_LIMIT_H

#include <stdatomic.h>

#include "common/fs/file.h"

/* The trainer and systemd hear of `beats`. Other ranks and the next job see the times of the files
 * in the save's folder. */
typedef struct pulse {
    _Atomic uint64_t *beats;
    const file *witness;
    _Atomic uint64_t touched_ms;
} pulse;

/* For any thread that may wait for the disk. */
void heartbeat_send(pulse *life);

typedef struct pace {
    uint64_t bytes_per_s;     /* 0 for no cap */
    _Atomic uint64_t free_ns; /* when all that was asked for so far has had its time */
} pace;

/* Waits until size_bytes may be written, beating meanwhile. Callers are served in turn. */
void rate_limit_await(pace *limit, uint64_t size_bytes, pulse *life);

#endif

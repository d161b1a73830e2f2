/* The cap on the rate of writing. */
#ifndef CKPTD_DAEMON_PIPELINE_RATE_LIMIT_H
#define CKPTD_DAEMON_PIPELINE_RATE_LIMIT_H

#include <stdatomic.h>

#include "daemon/pipeline/heartbeat.h"

typedef struct rate_limit {
    uint64_t bytes_per_s;     /* 0 for no cap */
    _Atomic uint64_t free_ns; /* when all that was asked for so far has had its time */
} rate_limit;

/* Waits until size_bytes may be written, sending heartbeats meanwhile. Callers are served in turn.
 */
void rate_limit_await(rate_limit *limit, uint64_t size_bytes, heartbeat *alive);

#endif

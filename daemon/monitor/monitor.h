/* What the daemon keeps for those who monitor it, and when it looks after them. */
#ifndef CKPTD_DAEMON_MONITOR_MONITOR_H
#define CKPTD_DAEMON_MONITOR_MONITOR_H

#include "daemon/monitor/prometheus.h"
#include "daemon/monitor/run_stats.h"

struct server;

/* Zeroed, it is empty and writes no file. */
typedef struct monitor {
    char user[256];
    record_list records;

    /* Since the daemon started. */
    uint64_t saves_durable;
    uint64_t saves_failed;
    uint64_t written_bytes; /* by saves that are over */
    uint64_t watchers_dropped;
    histogram stalls;
    histogram times_to_durable;

    uint64_t strangers_quiet_until_ms;
    size_t watcher_count;
    size_t drain_count;
    uint64_t arrivals; /* numbers the saves and removals of all runs */
    bool stop_wanted;  /* once those up to stop_after are over */
    uint64_t stop_after;

    struct textfile *file; /* NULL for none */
    uint64_t file_written_ms;
    bool file_outdated;
} monitor;

/* Before the loop runs, and after. */
ckptd_code monitor_start(struct server *owner, ckptd_error *error);
void monitor_stop(struct server *owner);

void monitor_tick(struct server *owner);

/* The daemon has begun to drain. */
void monitor_begin_stopping(struct server *owner);

/* Answers the drains that are done, and closes the monitors of a stopping daemon once nothing else
 * is left. So it is not for the middle of a request. */
void monitor_review(struct server *owner);

#endif

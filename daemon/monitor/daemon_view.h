/* All that monitors may see of the daemon. The pointers are borrowed, and lead to live values. */
#ifndef CKPTD_DAEMON_MONITOR_DAEMON_VIEW_H
#define CKPTD_DAEMON_MONITOR_DAEMON_VIEW_H

#include "daemon/monitor/recorder.h"
#include "proto/replies.h"

typedef struct daemon_view {
    daemon_identity identity;
    const char *socket_path;
    char user[256];
    uint64_t started_ms;
    unsigned worker_count;

    const server_state *state;
    const size_t *connection_count;
    const uint64_t *watchers_dropped;
    const budget *memory;
    const recorder *recorded;
} daemon_view;

#endif

/* The daemon's state. The loop's thread owns all of it, and does no file I/O in any run. */
#ifndef CKPTD_DAEMON_SERVER_H
#define CKPTD_DAEMON_SERVER_H

#include <sys/queue.h>
#include <uv.h>

#include "common/util/rlimit.h"
#include "daemon/config.h"
#include "daemon/ipc/listener.h"
#include "daemon/monitor/monitor.h"
#include "daemon/os/systemd_notify.h"
#include "daemon/pipeline/encode_pool.h"
#include "daemon/session/lost_saves.h"

#define SERVER_MAX_CONNECTIONS 1024
#define SERVER_MAX_RUNS 256
/* One process can take no more than this share of either. */
#define SERVER_SHARES 4

typedef struct server {
    const settings *config;
    listener *door;
    encode_pool shared;
    notifier systemd;
    rlimit_set limits; /* as it inherited them */

    uv_loop_t loop;
    uv_poll_t accepting;
    uv_poll_t accepting_monitors; /* if the door has that socket */
    uv_timer_t tick;
    uv_signal_t signals[2];

    TAILQ_HEAD(, connection) connections;
    size_t connection_count;
    size_t max_connections;
    TAILQ_HEAD(, run) runs;
    size_t run_count;
    uint64_t granted_bytes;
    TAILQ_HEAD(spare_list, spare) spares;
    size_t spare_count;
    uint64_t spare_bytes;
    orphans unheard;
    monitor monitoring;

    uint64_t started_ms;
    uint64_t idle_since_ms;
    bool draining;
    uint64_t draining_since_ms;
    bool stopped;
} server;

/* Serves until it has drained, after a signal or for want of work. */
ckptd_code server_run(const settings *config, listener *door, ckptd_error *error);

/* Finishes the saves that it has, and then stops. A second call does nothing. */
void server_drain(server *self, const char *reason);

/* To be called when a run or connection has gone. */
void server_review(server *self);

/* "service", "foreground" or "self-started" */
const char *server_kind(const server *self);

#endif

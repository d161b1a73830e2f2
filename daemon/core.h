/* The daemon without its process: all the parts that serve clients, wired together on a loop.
 * server.c adds the listening sockets, the timer, the signals and systemd, and tests run a core
 * over socket pairs instead.
 *
 * Only the loop's thread touches it, and that thread does no file I/O in any run. */
#ifndef CKPTD_DAEMON_CORE_H
#define CKPTD_DAEMON_CORE_H

#include "daemon/config.h"
#include "daemon/ipc/admission.h"
#include "daemon/ipc/handlers.h"
#include "daemon/monitor/metrics_export.h"

/* For clients to read their last replies, once the daemon drains. */
#define CORE_DRAIN_GRACE_MS 2000

/* What it points to is borrowed, and outlives the core. */
typedef struct core_options {
    uv_loop_t *loop;
    const daemon_config *config;
    const char *kind; /* a DAEMON_KIND_ */
    const char *socket_path;
    size_t max_connections;
    const rlimit_set *inherited_limits; /* of a self-started daemon; else NULL */
    /* Called after each change of state. On SERVER_DRAINING it may add last connections. */
    void (*on_state)(void *context, server_state state);
    void *context;
} core_options;

/* Each part owns its own state, and none knows this struct. */
typedef struct core {
    core_options options;
    server_state state;
    uint64_t idle_since_ms;
    uint64_t draining_since_ms;
    uv_prepare_t before_poll;

    encode_pool encoders;
    snapshot_cache cache;
    budget memory;
    session_table sessions;

    recorder recorded;
    daemon_view view;
    metrics_export metrics;

    client_list clients;
    admission gate;
    watch_stream watchers;
    drain_list drains;
    handler_services services;
} core;

/* On failure there is nothing to close. The struct must not move afterwards. */
ckptd_code core_open(core *self, const core_options *options, ckptd_error *error);

/* Once it has stopped, and the loop has run out. */
void core_close(core *self);

/* Takes ownership of a connected, non-blocking socket. */
void core_accept(core *self, int fd, bool as_monitor);

/* Does what depends on the time. Call it a few times a second, with clock_ms(). */
void core_tick(core *self, uint64_t now_ms);

/* Finishes the saves that it has, and then stops. A second call does nothing. */
void core_drain(core *self, const char *reason);

#endif

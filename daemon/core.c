/* The daemon serves until a signal, a drain request or idleness makes it drain. From then on it
 * takes no input from trainers beyond what they have sent, and keeps no snapshots. When the last
 * session has ended and only monitors are left, it closes those and has stopped.
 *
 * When things go wrong:
 * - What a trainer sends too late fails on its side, and it gives that to the next daemon.
 * - A client that does not read its replies holds the stop up only for CORE_DRAIN_GRACE_MS.
 * - A session whose disk hangs holds it up for good; see server.c for the way out. */
#include "daemon/core.h"

#include <assert.h>
#include <pwd.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/machine.h"
#include "common/util/state_machine.h"
#include "daemon/ipc/client_events.h"
#include "daemon/monitor/session_log.h"
#include "daemon/os/log.h"
#include "daemon/session/session_table.h"

static const state_row rows[] = {
    [SERVER_SERVING] = {"serving", STATE_BIT(SERVER_DRAINING)},
    [SERVER_DRAINING] = {"draining", STATE_BIT(SERVER_STOPPED)},
    [SERVER_STOPPED] = {"stopped", 0},
};
static const state_machine life = {"server", rows, COUNT_OF(rows)};

static void on_session_event(void *context, const session_event *event)
{
    core *self = context;
    recorder_observe(&self->recorded, event);
    session_log_observe(event);
    watch_observe(&self->watchers, event);
    drain_observe(&self->drains, event);
    client_events_observe(&self->clients, event);
    if (event->kind == SESSION_EVENT_ENDED) {
        self->idle_since_ms = clock_ms();
    }
}

static void on_request(void *context, client *from, const char *line, size_t length)
{
    const core *self = context;
    handlers_dispatch(&self->services, from, line, length);
}

static void on_client_leave(void *context, client *leaving)
{
    core *self = context;
    watch_leave(&self->watchers, leaving);
    drain_leave(&self->drains, leaving);
}

static void on_stop_wanted(void *context, const char *reason)
{
    core_drain(context, reason);
}

/* This runs before the loop waits, so never in the middle of a request or of a session's event. */
static void before_poll(uv_prepare_t *handle)
{
    core *self = handle->data;
    if (drain_answer(&self->drains)) {
        core_drain(self, "drained");
    }
    if (self->state != SERVER_DRAINING || self->sessions.count > 0 ||
        !client_list_has_only_monitors(&self->clients)) {
        return;
    }
    client_list_close_all(&self->clients);
    STATE_MOVE(&life, self->state, SERVER_STOPPED);
    uv_close((uv_handle_t *)handle, NULL);
    self->options.on_state(self->options.context, self->state);
}

void core_drain(core *self, const char *reason)
{
    if (self->state != SERVER_SERVING) {
        return;
    }
    log_line(LOG_LEVEL_INFO, "%s: stopping once its saves are written; open runs: %zu", reason,
             self->sessions.count);
    STATE_MOVE(&life, self->state, SERVER_DRAINING);
    self->draining_since_ms = clock_ms();
    recorder_stopping(&self->recorded);
    watch_publish_stopping(&self->watchers);
    snapshot_cache_close(&self->cache);
    self->options.on_state(self->options.context, self->state);
    client *each = NULL;
    TAILQ_FOREACH (each, &self->clients.all, link) {
        if (!client_is_monitor(each)) {
            connection_end_input(&each->conn);
        }
    }
}

void core_accept(core *self, int fd, bool as_monitor)
{
    assert(self->state != SERVER_STOPPED);
    admission_accept(&self->gate, &self->clients, fd, as_monitor);
}

static void end_grace(core *self)
{
    client *each = NULL;
    TAILQ_FOREACH (each, &self->clients.all, link) {
        connection_unblock(&each->conn);
    }
    if (self->sessions.count == 0) {
        drain_answer(&self->drains);
        client_list_close_all(&self->clients);
    }
}

void core_tick(core *self, uint64_t now_ms)
{
    session_table_poll_progress(&self->sessions);
    client_events_tick(&self->clients);
    if (self->sessions.count == 0) {
        encode_pool_free_idle_buffers(&self->encoders);
    }
    if (self->cache.count > 0) {
        /* A job that does not use ckptd cannot ask for memory, so the daemon has to notice. */
        const bool memory_is_short = machine_available_bytes() < machine_memory_bytes() / 10;
        snapshot_cache_expire(&self->cache, now_ms, memory_is_short);
    }
    run_stats_expire(&self->recorded.runs);
    metrics_export_tick(&self->metrics, now_ms);

    const uint64_t idle_exit_ms = self->options.config->idle_exit_ms;
    if (self->state != SERVER_SERVING) {
        if (now_ms >= self->draining_since_ms + CORE_DRAIN_GRACE_MS) {
            end_grace(self);
        }
    } else if (self->sessions.count > 0 || self->cache.count > 0) {
        self->idle_since_ms = now_ms;
    } else if (idle_exit_ms > 0 && now_ms >= self->idle_since_ms + idle_exit_ms) {
        core_drain(self, "idle");
    }
}

static void name_user(char *name, size_t size)
{
    char space[16384];
    struct passwd entry;
    struct passwd *found = NULL;
    if (getpwuid_r(geteuid(), &entry, space, sizeof space, &found) == 0 && found != NULL) {
        snprintf(name, size, "%s", found->pw_name);
    } else {
        snprintf(name, size, "%u", geteuid());
    }
}

/* From the bottom up. Nothing here can fail. */
static void wire_parts(core *self)
{
    const core_options *options = &self->options;
    const daemon_config *config = options->config;
    snapshot_cache_init(&self->cache, config->hold_ms);
    self->memory = (budget){.limit_bytes = config->memory_bytes, .cache = &self->cache};
    session_table_init(&self->sessions, &(session_services){.loop = options->loop,
                                                            .server = &self->state,
                                                            .encoders = &self->encoders,
                                                            .memory = &self->memory,
                                                            .cache = &self->cache,
                                                            .observer = on_session_event,
                                                            .observer_context = self});

    recorder_init(&self->recorded);
    self->view = (daemon_view){
        .identity = {CKPTD_VERSION, PROTOCOL_VERSION, (uint64_t)getpid(), options->kind},
        .socket_path = options->socket_path,
        .started_ms = self->idle_since_ms,
        .worker_count = self->encoders.worker_count,
        .state = &self->state,
        .connection_count = &self->clients.count,
        .watchers_dropped = &self->watchers.dropped_count,
        .memory = &self->memory,
        .recorded = &self->recorded};
    name_user(self->view.user, sizeof self->view.user);

    client_list_init(&self->clients, options->loop,
                     &(client_callbacks){on_request, on_client_leave, self});
    self->gate.policy = (admission_policy){options->max_connections, config->has_monitor_group,
                                           config->monitor_gid};
    self->watchers = (watch_stream){.clients = &self->clients, .sessions = &self->sessions};
    drain_list_init(&self->drains, &self->sessions);
    self->services = (handler_services){.sessions = &self->sessions,
                                        .recorded = &self->recorded,
                                        .watchers = &self->watchers,
                                        .drains = &self->drains,
                                        .view = &self->view,
                                        .inherited_limits = options->inherited_limits,
                                        .stop = on_stop_wanted,
                                        .stop_context = self};
}

ckptd_code core_open(core *self, const core_options *options, ckptd_error *error)
{
    const daemon_config *config = options->config;
    *self = (core){.options = *options, .idle_since_ms = clock_ms()};
    const encode_pool_options encoding = {.workers = config->workers,
                                          .write_bytes_per_s = config->write_bytes_per_s,
                                          .links = config->links,
                                          .link_check_ms = config->link_check_ms};
    if (encode_pool_start(&self->encoders, &encoding, error) != CKPTD_OK) {
        goto stop_encoders;
    }
    wire_parts(self);
    if (metrics_export_start(&self->metrics, config->metrics_path, &self->view, error) !=
        CKPTD_OK) {
        goto stop_encoders;
    }
    uv_prepare_init(options->loop, &self->before_poll); /* neither of these two can fail */
    uv_prepare_start(&self->before_poll, before_poll);
    self->before_poll.data = self;
    return CKPTD_OK;

stop_encoders:
    encode_pool_stop(&self->encoders);
    return error_code(error);
}

void core_close(core *self)
{
    assert(self->state == SERVER_STOPPED);
    assert(self->clients.count == 0 && self->sessions.count == 0);
    assert(self->watchers.watcher_count == 0 && TAILQ_EMPTY(&self->drains.waiting));
    assert(self->memory.granted_bytes == 0 && self->cache.count == 0);
    metrics_export_stop(&self->metrics);
    recorder_destroy(&self->recorded);
    encode_pool_stop(&self->encoders);
}

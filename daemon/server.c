/* SIGTERM or SIGINT drains the core, and the loop ends when that has stopped.
 *
 * When things go wrong:
 * - If it is out of descriptors, it stops accepting until the next tick.
 * - If its socket is removed, it makes that again.
 * - If a drain never ends, as on a disk that hangs, SIGINT exits at once. */
#include "daemon/server.h"

#include <errno.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/machine.h"
#include "common/util/text.h"
#include "daemon/core.h"
#include "daemon/os/capacity.h"
#include "daemon/os/log.h"
#include "daemon/os/systemd_notify.h"
#include "daemon/session/session_table.h"

enum { TICK_MS = 200, ACCEPTS_PER_TURN = 64, MIN_CONNECTIONS = 16 };

static const int stop_signals[] = {SIGTERM, SIGINT};

typedef struct server {
    listener *sockets;
    systemd_notifier systemd;
    rlimit_set limits; /* as it inherited them */
    core parts;

    uv_loop_t loop;
    uv_poll_t accepting;
    uv_poll_t accepting_monitors; /* if the listener has that socket */
    uv_timer_t tick;
    uv_signal_t signals[COUNT_OF(stop_signals)];
} server;

/* Returns false if a connection is waiting that cannot be accepted now. */
static bool accept_waiting(server *self, int listening_fd, size_t most)
{
    for (size_t accepted = 0; accepted < most;) {
        const int fd = accept4(listening_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd >= 0) {
            core_accept(&self->parts, fd, listening_fd == self->sockets->monitor_fd);
            accepted++;
        } else if (errno != EINTR && errno != ECONNABORTED) {
            return errno == EAGAIN;
        }
    }
    return true;
}

static void on_acceptable(uv_poll_t *handle, int status, int events)
{
    (void)status;
    (void)events;
    server *self = handle->data;
    const int fd = handle == &self->accepting ? self->sockets->fd : self->sockets->monitor_fd;
    if (!accept_waiting(self, fd, ACCEPTS_PER_TURN)) {
        uv_poll_stop(handle);
    }
}

static int start_polling(uv_poll_t *handle)
{
    return uv_is_active((uv_handle_t *)handle) ? 0
                                               : uv_poll_start(handle, UV_READABLE, on_acceptable);
}

/* Monitors of a service are let in while it drains too. */
static int resume_accepting(server *self)
{
    int status = 0;
    if (self->parts.state == SERVER_SERVING) {
        status = start_polling(&self->accepting);
    }
    if (status == 0 && self->sockets->monitor_fd >= 0) {
        status = start_polling(&self->accepting_monitors);
    }
    return status;
}

static void notify_systemd(server *self)
{
    const core *parts = &self->parts;
    const server_summary summary = {.stopping = server_is_stopping(parts->state),
                                    .run_count = parts->sessions.count,
                                    .unfinished_count = session_table_count_jobs(&parts->sessions),
                                    .used_bytes =
                                        parts->memory.granted_bytes + parts->cache.size_bytes,
                                    .budget_bytes = parts->memory.limit_bytes,
                                    .progress_mark = session_table_progress_mark(&parts->sessions)};
    systemd_notify_update(&self->systemd, &summary);
}

static void stop_listening(server *self)
{
    uv_poll_stop(&self->accepting);
    listener_retire(self->sockets);
    /* systemd's socket stays open, and what comes after this waits there. */
    accept_waiting(self, self->sockets->fd, self->sockets->activated ? SOMAXCONN : SIZE_MAX);
    notify_systemd(self);
}

static void close_handles(server *self)
{
    uv_close((uv_handle_t *)&self->accepting, NULL);
    if (self->sockets->monitor_fd >= 0) {
        uv_close((uv_handle_t *)&self->accepting_monitors, NULL);
    }
    uv_close((uv_handle_t *)&self->tick, NULL);
    /* Without its handle, a late SIGTERM would kill it before it has tidied up. */
    sigset_t late;
    sigemptyset(&late);
    sigaddset(&late, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &late, NULL);
    for (size_t i = 0; i < COUNT_OF(self->signals); i++) {
        uv_close((uv_handle_t *)&self->signals[i], NULL);
    }
}

static void on_state(void *context, server_state state)
{
    if (state == SERVER_DRAINING) {
        stop_listening(context);
    } else {
        close_handles(context);
    }
}

static void on_signal(uv_signal_t *handle, int number)
{
    server *self = handle->data;
    /* A scheduler and a job's script may each send SIGTERM, and neither means to lose a save. */
    if (number == SIGINT && server_is_stopping(self->parts.state)) {
        log_line(LOG_LEVEL_WARNING, "SIGINT while stopping: leaving %zu runs unfinished",
                 self->parts.sessions.count);
        log_flush();
        _exit(1);
    }
    core_drain(&self->parts, number == SIGINT ? "SIGINT" : "SIGTERM");
}

/* A cleaner of /tmp may remove the socket. No job could then connect, and while this daemon has the
 * lock, none could start another. */
static void renew_socket(server *self)
{
    if (self->parts.state != SERVER_SERVING || !listener_has_lost_path(self->sockets)) {
        return;
    }
    uv_poll_stop(&self->accepting);
    accept_waiting(self, self->sockets->fd, SOMAXCONN);
    ckptd_error ignored;
    if (listener_renew(self->sockets, &ignored) == CKPTD_OK) {
        log_line(LOG_LEVEL_WARNING, "%s was removed, and has been made again",
                 self->sockets->place.socket.sun_path);
    }
}

static void on_tick(uv_timer_t *handle)
{
    server *self = handle->data;
    core_tick(&self->parts, clock_ms());
    renew_socket(self);
    resume_accepting(self);
    notify_systemd(self);
}

static ckptd_code check_uv(int status, ckptd_error *error)
{
    return status < 0 ? error_errno(error, -status, "starting the event loop") : CKPTD_OK;
}

static ckptd_code start_handles(server *self, ckptd_error *error)
{
    uv_loop_t *loop = &self->loop;
    TRY(check_uv(uv_loop_init(loop), error));
    self->accepting.data = self->accepting_monitors.data = self->tick.data = self;
    TRY(check_uv(uv_poll_init(loop, &self->accepting, self->sockets->fd), error));
    if (self->sockets->monitor_fd >= 0) {
        TRY(check_uv(uv_poll_init(loop, &self->accepting_monitors, self->sockets->monitor_fd),
                     error));
    }
    TRY(check_uv(resume_accepting(self), error));
    TRY(check_uv(uv_timer_init(loop, &self->tick), error));
    TRY(check_uv(uv_timer_start(&self->tick, on_tick, TICK_MS, TICK_MS), error));
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        self->signals[i].data = self;
        TRY(check_uv(uv_signal_init(loop, &self->signals[i]), error));
        TRY(check_uv(uv_signal_start(&self->signals[i], on_signal, stop_signals[i]), error));
    }
    return CKPTD_OK;
}

static const char *kind_of(const daemon_config *config, const listener *sockets)
{
    if (sockets->activated) {
        return DAEMON_KIND_SERVICE;
    }
    return config->detach ? DAEMON_KIND_SELF_STARTED : DAEMON_KIND_FOREGROUND;
}

/* After a failure the process exits, so the loop's handles are left as they are. */
static ckptd_code serve(server *self, const daemon_config *config, ckptd_error *error)
{
    /* Connections and what they pass may use a part of the descriptors; saves need the rest. */
    const size_t affordable = machine_raise_fd_limit() / (CHANNEL_MAX_FDS + 4);
    const core_options options = {
        .loop = &self->loop,
        .config = config,
        .kind = kind_of(config, self->sockets),
        .socket_path = self->sockets->place.socket.sun_path,
        .max_connections = size_min(SERVER_MAX_CONNECTIONS, size_max(affordable, MIN_CONNECTIONS)),
        .inherited_limits = config->detach ? &self->limits : NULL,
        .on_state = on_state,
        .context = self};
    TRY(start_handles(self, error));
    TRY(core_open(&self->parts, &options, error));

    log_line(LOG_LEVEL_INFO, "ckptd " CKPTD_VERSION " (pid %d) listens on %s; budget %s", getpid(),
             options.socket_path, text_size(config->memory_bytes).text);
    config_warn_of_unknown_variables();
    notify_systemd(self);
    uv_run(&self->loop, UV_RUN_DEFAULT);
    log_line(LOG_LEVEL_INFO, "stopped");
    uv_loop_close(&self->loop);
    core_close(&self->parts);
    return CKPTD_OK;
}

ckptd_code server_run(const daemon_config *config, listener *sockets, ckptd_error *error)
{
    /* Static, so that a leak check still sees a loop that failed to start. */
    static server self;
    self = (server){.sockets = sockets, .systemd.fd = -1, .limits = rlimit_of_process()};
    if (!config->detach) {
        TRY(systemd_notify_open(&self.systemd, error));
    }
    const ckptd_code code = serve(&self, config, error);
    systemd_notify_close(&self.systemd);
    return code;
}

#include "daemon/server.h"

#include <errno.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/machine.h"
#include "common/util/text.h"
#include "daemon/ipc/client_events.h"
#include "daemon/ipc/connection.h"
#include "daemon/os/log.h"
#include "daemon/session/session.h"

enum {
    TICK_MS = 200,
    ACCEPTS_PER_TURN = 64,
    DRAIN_GRACE_MS = 2000 /* for clients to read their last replies */
};

/* Returns false if a connection is waiting that cannot be accepted now. */
static bool accept_waiting(server *self, int door_fd, size_t most)
{
    for (size_t accepted = 0; accepted < most;) {
        const int fd = accept4(door_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd >= 0) {
            (door_fd == self->door->fd ? connection_open : connection_open_monitor)(self, fd);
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
    const int fd = handle == &self->accepting ? self->door->fd : self->door->monitor_fd;
    if (!accept_waiting(self, fd, ACCEPTS_PER_TURN)) {
        uv_poll_stop(handle); /* out of descriptors: the next tick tries again */
    }
}

static int resume_accepting(server *self)
{
    int status = 0;
    if (!self->draining && !uv_is_active((uv_handle_t *)&self->accepting)) {
        status = uv_poll_start(&self->accepting, UV_READABLE, on_acceptable);
    }
    if (status == 0 && self->door->monitor_fd >= 0 && !self->stopped &&
        !uv_is_active((uv_handle_t *)&self->accepting_monitors)) {
        status = uv_poll_start(&self->accepting_monitors, UV_READABLE, on_acceptable);
    }
    return status;
}

/* Whatever clients have sent by now is still carried out. What they send later fails on their
 * side, and they give it to the next daemon. */
void server_drain(server *self, const char *reason)
{
    if (self->draining) {
        return;
    }
    log_line(LOG_LEVEL_INFO, "%s: stopping once its saves are written; open runs: %zu", reason,
             self->run_count);
    self->draining = true;
    self->draining_since_ms = clock_ms();
    monitor_begin_stopping(self);
    uv_poll_stop(&self->accepting);
    listener_retire(self->door);
    /* systemd's socket stays open, and what comes after this waits there. */
    accept_waiting(self, self->door->fd, self->door->activated ? SOMAXCONN : SIZE_MAX);
    while (snapshot_cache_evict(self)) {
    }
    connection *each = NULL;
    TAILQ_FOREACH (each, &self->connections, link) {
        connection_end_input(each);
    }
    systemd_notify_review(&self->systemd, self);
    server_review(self);
}

static void on_signal(uv_signal_t *handle, int number)
{
    server *self = handle->data;
    /* A scheduler and a job's script may each send SIGTERM, and neither means to lose a save. */
    if (self->draining && number == SIGTERM) {
        return;
    }
    if (self->draining) {
        log_line(LOG_LEVEL_WARNING, "SIGINT while stopping: leaving %zu runs unfinished",
                 self->run_count);
        log_flush();
        _exit(1);
    }
    server_drain(self, number == SIGINT ? "SIGINT" : "SIGTERM");
}

/* A cleaner of /tmp may remove the socket. No job could then connect, and while this daemon has the
 * lock, none could start another. */
static void renew_socket(server *self)
{
    if (self->draining || !listener_has_lost_path(self->door)) {
        return;
    }
    uv_poll_stop(&self->accepting);
    accept_waiting(self, self->door->fd, SOMAXCONN);
    ckptd_error ignored;
    if (listener_renew(self->config, self->door, &ignored) == CKPTD_OK) {
        log_line(LOG_LEVEL_WARNING, "%s was removed, and has been made again",
                 self->door->place.socket.sun_path);
    }
}

static void on_tick(uv_timer_t *handle)
{
    server *self = handle->data;
    run *each = NULL;
    TAILQ_FOREACH (each, &self->runs, link) {
        client_events_progress(each);
    }
    if (self->run_count == 0) {
        encode_pool_free_idle_buffers(&self->shared);
    }
    snapshot_cache_review(self);
    monitor_tick(self);
    const uint64_t now_ms = clock_ms();
    const uint64_t idle_exit_ms = self->config->idle_exit_ms;
    if (self->draining) {
        connection *client = NULL;
        TAILQ_FOREACH (client, &self->connections, link) {
            if (now_ms - self->draining_since_ms >= DRAIN_GRACE_MS) {
                connection_stop_waiting(client);
            }
        }
        while (self->run_count == 0 && self->connection_count > 0 &&
               now_ms - self->draining_since_ms >= DRAIN_GRACE_MS) {
            connection_close(TAILQ_FIRST(&self->connections));
        }
    } else if (self->run_count > 0 || self->spare_count > 0) {
        self->idle_since_ms = now_ms;
    } else if (idle_exit_ms > 0 && now_ms - self->idle_since_ms >= idle_exit_ms) {
        server_drain(self, "idle");
    }
    renew_socket(self);
    resume_accepting(self);
    systemd_notify_review(&self->systemd, self);
}

void server_review(server *self)
{
    monitor_review(self);
    if (!self->draining || self->stopped || self->run_count > 0 || self->connection_count > 0) {
        return;
    }
    self->stopped = true;
    uv_close((uv_handle_t *)&self->accepting, NULL);
    if (self->door->monitor_fd >= 0) {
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

const char *server_kind(const server *self)
{
    if (self->door->activated) {
        return "service";
    }
    return self->config->detach ? "self-started" : "foreground";
}

static int start_handles(server *self)
{
    static const int numbers[] = {SIGTERM, SIGINT};
    self->accepting.data = self->accepting_monitors.data = self->tick.data = self;
    int status = uv_loop_init(&self->loop);
    status = status < 0 ? status : uv_poll_init(&self->loop, &self->accepting, self->door->fd);
    if (status == 0 && self->door->monitor_fd >= 0) {
        status = uv_poll_init(&self->loop, &self->accepting_monitors, self->door->monitor_fd);
    }
    status = status < 0 ? status : resume_accepting(self);
    status = status < 0 ? status : uv_timer_init(&self->loop, &self->tick);
    status = status < 0 ? status : uv_timer_start(&self->tick, on_tick, TICK_MS, TICK_MS);
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        self->signals[i].data = self;
        status = status < 0 ? status : uv_signal_init(&self->loop, &self->signals[i]);
        status = status < 0 ? status : uv_signal_start(&self->signals[i], on_signal, numbers[i]);
    }
    return status;
}

ckptd_code server_run(const settings *config, listener *door, ckptd_error *error)
{
    server self = {.config = config, .door = door, .started_ms = clock_ms()};
    self.idle_since_ms = self.started_ms;
    self.limits = rlimit_of_process();
    /* Connections and what they pass may use a part of the descriptors; saves need the rest. */
    self.max_connections = size_min(SERVER_MAX_CONNECTIONS,
                                    size_max(machine_raise_fd_limit() / (CHANNEL_MAX_FDS + 4), 16));
    TAILQ_INIT(&self.connections);
    TAILQ_INIT(&self.runs);
    TAILQ_INIT(&self.spares);

    self.systemd.fd = -1;
    if (!config->detach) {
        TRY(systemd_notify_open(&self.systemd, error));
    }
    const encode_pool_options encoding = {.workers = config->workers,
                                          .write_bytes_per_s = config->write_bytes_per_s,
                                          .links = config->links,
                                          .link_check_ms = config->link_check_ms};
    ckptd_code code = encode_pool_start(&self.shared, &encoding, error);
    code = code == CKPTD_OK ? monitor_start(&self, error) : code;
    const int status = code == CKPTD_OK ? start_handles(&self) : 0;
    if (status < 0) {
        code = error_errno(error, -status, "starting the event loop");
    }
    if (code == CKPTD_OK) {
        log_line(LOG_LEVEL_INFO, "ckptd " CKPTD_VERSION " (pid %d) listens on %s; budget %s",
                 getpid(), door->place.socket.sun_path, text_size(config->memory_bytes).text);
        config_warn_of_strangers();
        systemd_notify_review(&self.systemd, &self);
        uv_run(&self.loop, UV_RUN_DEFAULT);
        log_line(LOG_LEVEL_INFO, "stopped");
        uv_loop_close(&self.loop);
    }
    monitor_stop(&self);
    encode_pool_stop(&self.shared);
    systemd_notify_close(&self.systemd);
    return code;
}

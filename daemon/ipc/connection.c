#include "daemon/ipc/connection.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "daemon/ipc/admission.h"
#include "daemon/ipc/drain.h"
#include "daemon/ipc/handlers.h"
#include "daemon/ipc/watch.h"
#include "daemon/os/log.h"
#include "proto/message.h"

/* With this much unsent, a client's requests wait until it has read its replies. */
#define OUTPUT_PAUSE_BYTES (64 * KIB)

/* Enough to empty a full socket, and an end if its peer keeps filling it. */
enum { CATCH_UP_READS = 64 };

static void on_ready(uv_poll_t *watcher, int status, int events);

static bool is_paused(const connection *self)
{
    return self->output.size >= OUTPUT_PAUSE_BYTES;
}

static bool takes_requests(const connection *self)
{
    return !is_paused(self) && self->awaited_drain == NULL && !self->had_its_turn;
}

/* It is owed events or a late reply, so the end of its input is not its end. */
static bool is_owed(const connection *self)
{
    return self->is_watcher || self->awaited_drain != NULL;
}

/* libuv reports a hang-up only as one of the events asked for, so one that is owed something asks
 * for urgent data, which no client sends. */
static void listen_for(connection *self, int more_events)
{
    const int events = (!self->input.ended && takes_requests(self) ? UV_READABLE : 0) |
                       (self->output.size > 0 || self->had_its_turn ? UV_WRITABLE : 0) |
                       (is_owed(self) ? UV_PRIORITIZED : 0);
    uv_poll_start(&self->watcher, events | more_events, on_ready);
}

static bool has_hung_up(const connection *self)
{
    struct pollfd watched = {self->fd, POLLPRI, 0};
    return poll(&watched, 1, 0) > 0;
}

static void stop_writing(connection *self)
{
    self->deaf = true;
    buffer_free(&self->output);
    shutdown(self->fd, SHUT_WR);
}

static void flush(connection *self)
{
    if (self->output.size == 0) {
        return;
    }
    const ssize_t sent = channel_send(self->fd, self->output.data, self->output.size, NULL, 0);
    if (sent < 0) {
        stop_writing(self);
    } else if ((size_t)sent == self->output.size) {
        buffer_free(&self->output);
    } else {
        buffer_consume(&self->output, (size_t)sent);
    }
}

static void send_output(connection *self)
{
    if (self->deaf || self->output.failed || self->output.size > MESSAGE_MAX_REPLY_BYTES) {
        stop_writing(self);
    }
    flush(self);
    if (self->output.size > 0) {
        listen_for(self, 0);
    }
}

void connection_send(connection *self, json_out *message)
{
    json_end(message, &self->output);
    send_output(self);
}

void connection_send_line(connection *self, const buffer *line)
{
    buffer_append(&self->output, line->data, line->size);
    send_output(self);
}

void connection_send_fd(connection *self, json_out *message, int fd)
{
    json_end(message, &self->output);
    const ssize_t sent = self->output.failed
                             ? -1
                             : channel_send(self->fd, self->output.data, self->output.size, &fd, 1);
    if (sent < 0) {
        stop_writing(self);
    } else {
        buffer_consume(&self->output, (size_t)sent);
    }
}

static void refuse(connection *self, const ckptd_error *error)
{
    handlers_refuse(self, error);
    connection_close(self);
}

/* Handles the lines at hand and reads once more, or to the end if the peer is gone. Returns false
 * if it closed the connection. */
static bool serve(connection *self, bool peer_gone)
{
    for (bool may_read = true, idle = false;; may_read = peer_gone && !idle) {
        const char *line = NULL;
        size_t length = 0;
        while (takes_requests(self) && inbox_next_line(&self->input, &line, &length)) {
            handlers_dispatch(self, line, length);
            self->had_its_turn = !self->is_owner;
        }
        if (!may_read || !takes_requests(self) || self->input.ended) {
            return true;
        }
        ckptd_error error;
        if (inbox_receive(&self->input, self->fd, &idle, &error) != CKPTD_OK) {
            refuse(self, &error);
            return false;
        }
    }
}

static void attend(connection *self, int status)
{
    /* An error means that the peer died with replies unread. Its last save may still be queued. */
    if (status < 0) {
        stop_writing(self);
    }
    flush(self);
    self->had_its_turn = false;
    if (!serve(self, status < 0)) {
        return;
    }
    const bool all_read = self->input.ended && takes_requests(self);
    if (all_read && self->run != NULL) {
        session_finish(self->run);
    }
    if (status < 0 || (is_owed(self) && (self->deaf || has_hung_up(self))) ||
        (all_read && self->run == NULL && self->output.size == 0 && !is_owed(self))) {
        connection_close(self);
    } else {
        listen_for(self, 0);
    }
}

static void on_ready(uv_poll_t *watcher, int status, int events)
{
    (void)events;
    connection *self = watcher->data;
    server *owner = self->owner;
    attend(self, status);
    monitor_review(owner);
}

/* Anyone may be able to connect, so strangers get a line a minute. */
static void log_stranger(const connection *self, const ckptd_error *error)
{
    uint64_t *quiet_until_ms = &self->owner->monitoring.strangers_quiet_until_ms;
    if (clock_ms() >= *quiet_until_ms) {
        *quiet_until_ms = clock_ms() + 60000;
        log_line(LOG_LEVEL_WARNING, "refused pid %d: %s", self->pid, error->message);
    }
}

static void admit(connection *self)
{
    ckptd_error error;
    if (admission_identify(self, &error) != CKPTD_OK) {
        log_stranger(self, &error);
        refuse(self, &error);
        return;
    }
    self->is_monitor |= !self->is_owner;
    /* Closing a file can block for as long as whoever serves its filesystem likes. */
    self->input.ignores_fds = !self->is_owner;
    connection *excess = admission_find_excess(self, &error);
    if (excess != self) {
        listen_for(self, 0);
    }
    if (excess != NULL) {
        refuse(excess, &error);
    }
}

static void open_as(server *owner, int fd, bool is_monitor)
{
    connection *self = calloc(1, sizeof *self);
    if (self == NULL || uv_poll_init(&owner->loop, &self->watcher, fd) != 0) {
        free(self);
        close(fd);
        return;
    }
    self->owner = owner;
    self->watcher.data = self;
    self->fd = fd;
    self->is_monitor = is_monitor;
    self->input.max_line_bytes = MESSAGE_MAX_REQUEST_BYTES;
    TAILQ_INSERT_TAIL(&owner->connections, self, link);
    owner->connection_count++;
    admit(self);
}

void connection_open(server *owner, int fd)
{
    open_as(owner, fd, false);
}

void connection_open_monitor(server *owner, int fd)
{
    open_as(owner, fd, true);
}

void connection_resume(connection *self)
{
    listen_for(self, UV_WRITABLE);
}

void connection_catch_up(connection *self)
{
    for (int reads = 0, unread_bytes = 0;
         reads < CATCH_UP_READS && ioctl(self->fd, FIONREAD, &unread_bytes) == 0 &&
         unread_bytes > 0;
         reads++) {
        if (!serve(self, false)) {
            return;
        }
    }
    connection_resume(self);
}

void connection_cut(connection *self)
{
    stop_writing(self);
    shutdown(self->fd, SHUT_RD);
    listen_for(self, UV_READABLE);
}

void connection_end_input(connection *self)
{
    if (!self->is_monitor) {
        shutdown(self->fd, SHUT_RD);
    }
}

void connection_drop_input(connection *self)
{
    shutdown(self->fd, SHUT_RD);
    inbox_clear(&self->input);
    self->input.ended = true;
    watch_leave(self);
}

void connection_stop_waiting(connection *self)
{
    if (is_paused(self)) {
        stop_writing(self);
        uv_poll_start(&self->watcher, UV_READABLE, on_ready);
    }
}

static void on_closed(uv_handle_t *watcher)
{
    connection *self = watcher->data;
    server *owner = self->owner;
    free(self);
    server_review(owner);
}

void connection_close(connection *self)
{
    if (self->run != NULL) {
        session_detach(self->run);
    }
    watch_leave(self);
    drain_leave(self);
    TAILQ_REMOVE(&self->owner->connections, self, link);
    self->owner->connection_count--;
    uv_close((uv_handle_t *)&self->watcher, on_closed);
    close(self->fd);
    inbox_clear(&self->input);
    buffer_free(&self->output);
}

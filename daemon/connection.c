#include "daemon/connection.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/request.h"
#include "daemon/run.h"
#include "proto/wire/message.h"

/* With this much unsent, a client's requests wait until it has read its replies. */
#define OUTPUT_PAUSE_BYTES (64 * KIB)

static void on_ready(uv_poll_t *watcher, int status, int events);

static bool is_paused(const connection *self)
{
    return self->output.size >= OUTPUT_PAUSE_BYTES;
}

static void watch(connection *self)
{
    const int events = (self->input.ended || is_paused(self) ? 0 : UV_READABLE) |
                       (self->output.size > 0 ? UV_WRITABLE : 0);
    uv_poll_start(&self->watcher, events, on_ready);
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

void connection_send(connection *self, json_out *message)
{
    json_end(message, &self->output);
    if (self->deaf || self->output.failed || self->output.size > MESSAGE_MAX_REPLY_BYTES) {
        stop_writing(self);
    }
    flush(self);
    if (self->output.size > 0) {
        watch(self);
    }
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
    request_refuse(self, error);
    connection_close(self);
}

/* Handles the lines at hand and reads once more, or to the end if the peer is gone. Returns false
 * if it closed the connection. */
static bool serve(connection *self, bool peer_gone)
{
    for (bool may_read = true, idle = false;; may_read = peer_gone && !idle) {
        const char *line = NULL;
        size_t length = 0;
        while (!is_paused(self) && inbox_next_line(&self->input, &line, &length)) {
            request_handle(self, line, length);
        }
        if (!may_read || is_paused(self) || self->input.ended) {
            return true;
        }
        ckptd_error error;
        if (inbox_receive(&self->input, self->fd, &idle, &error) != CKPTD_OK) {
            refuse(self, &error);
            return false;
        }
    }
}

static void on_ready(uv_poll_t *watcher, int status, int events)
{
    (void)events;
    connection *self = watcher->data;
    /* An error means that the peer died with replies unread. Its last save may still be queued. */
    if (status < 0) {
        stop_writing(self);
    }
    flush(self);
    if (!serve(self, status < 0)) {
        return;
    }
    const bool all_read = self->input.ended && !is_paused(self);
    if (all_read && self->run != NULL) {
        run_finish(self->run);
    }
    if (status < 0 || (all_read && self->run == NULL && self->output.size == 0)) {
        connection_close(self);
    } else {
        watch(self);
    }
}

/* At a limit, a newcomer displaces the oldest connection that has no run: one of its own process
 * if that has more than its share. So idle connections can never lock a trainer out. */
static ckptd_code make_room(connection *self, ckptd_error *error)
{
    server *owner = self->owner;
    size_t own_count = 0;
    connection *oldest = NULL;
    connection *oldest_own = NULL;
    connection *each = NULL;
    TAILQ_FOREACH (each, &owner->connections, link) {
        own_count += each->pid == self->pid;
        if (each != self && each->run == NULL) {
            oldest = oldest != NULL ? oldest : each;
            oldest_own = oldest_own == NULL && each->pid == self->pid ? each : oldest_own;
        }
    }
    const bool greedy = own_count > SERVER_MAX_CONNECTIONS / SERVER_SHARES;
    if (!greedy && owner->connection_count <= owner->max_connections) {
        return CKPTD_OK;
    }
    error_format(error, CKPTD_ERR_LIMIT, "the daemon is at its limit of %zu connections%s",
                 greedy ? SERVER_MAX_CONNECTIONS / SERVER_SHARES : owner->max_connections,
                 greedy ? " from one process" : "");
    connection *displaced = oldest_own != NULL || greedy ? oldest_own : oldest;
    if (displaced == NULL) {
        return error_code(error);
    }
    refuse(displaced, error);
    return CKPTD_OK;
}

static ckptd_code admit(connection *self, ckptd_error *error)
{
    struct ucred peer = {.uid = (uid_t)-1};
    socklen_t size = sizeof peer;
    getsockopt(self->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    self->pid = peer.pid;
    self->may_save = peer.uid == geteuid();
    if (!self->may_save && peer.uid != 0) {
        return error_set(error, CKPTD_ERR_DENIED, "this daemon serves uid %u only, not uid %u",
                         geteuid(), peer.uid);
    }
    return make_room(self, error);
}

void connection_open(server *owner, int fd)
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
    self->input.max_line_bytes = MESSAGE_MAX_REQUEST_BYTES;
    TAILQ_INSERT_TAIL(&owner->connections, self, link);
    owner->connection_count++;

    ckptd_error error;
    if (admit(self, &error) == CKPTD_OK) {
        watch(self);
    } else {
        refuse(self, &error);
    }
}

void connection_end_input(connection *self)
{
    shutdown(self->fd, SHUT_RD);
}

void connection_drop_input(connection *self)
{
    connection_end_input(self);
    inbox_clear(&self->input);
    self->input.ended = true;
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
        run_detach(self->run);
    }
    TAILQ_REMOVE(&self->owner->connections, self, link);
    self->owner->connection_count--;
    uv_close((uv_handle_t *)&self->watcher, on_closed);
    close(self->fd);
    inbox_clear(&self->input);
    buffer_free(&self->output);
}

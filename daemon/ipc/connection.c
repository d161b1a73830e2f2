/* Whenever the socket is ready, on_ready() sends what is queued, hands over the lines that have
 * come, and reads once more. Once the peer has sent its last line and has all its replies, the
 * connection closes, unless the owner holds it open.
 *
 * When things go wrong:
 * - A peer that reads no replies is paused. If it falls too far behind, its output ends.
 * - If the output ends, for that or because a send fails, the input is still read to its end. So a
 *   trainer's last save is written though the trainer died just after sending it.
 * - A line that is too long, or descriptors that cannot be kept, close the connection. */
#include "daemon/ipc/connection.h"

#include <assert.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/state_machine.h"
#include "proto/message.h"

/* Enough to empty a full socket, and an end if its peer keeps filling it. */
enum { CATCH_UP_READS = 64 };

static const state_row rows[] = {
    [CONNECTION_OPEN] = {"open", STATE_BIT(CONNECTION_READ_CLOSED) |
                                     STATE_BIT(CONNECTION_WRITE_CLOSED) |
                                     STATE_BIT(CONNECTION_CLOSED)},
    [CONNECTION_READ_CLOSED] = {"read closed",
                                STATE_BIT(CONNECTION_BOTH_CLOSED) | STATE_BIT(CONNECTION_CLOSED)},
    [CONNECTION_WRITE_CLOSED] = {"write closed",
                                 STATE_BIT(CONNECTION_BOTH_CLOSED) | STATE_BIT(CONNECTION_CLOSED)},
    [CONNECTION_BOTH_CLOSED] = {"both closed", STATE_BIT(CONNECTION_CLOSED)},
    [CONNECTION_CLOSED] = {"closed", 0},
};
static const state_machine life = {"connection", rows, COUNT_OF(rows)};

static void on_ready(uv_poll_t *handle, int status, int events);

static bool can_read(const connection *self)
{
    return self->state == CONNECTION_OPEN || self->state == CONNECTION_WRITE_CLOSED;
}

static bool can_write(const connection *self)
{
    return self->state == CONNECTION_OPEN || self->state == CONNECTION_READ_CLOSED;
}

static bool is_paused(const connection *self)
{
    return self->output.size >= CONNECTION_PAUSE_BYTES;
}

static bool takes_lines(const connection *self)
{
    return can_read(self) && !is_paused(self) && !self->had_its_turn &&
           self->callbacks->hold(self) != CONNECTION_HOLD_FOR_REPLY;
}

static bool needs_listener(const connection *self)
{
    const connection_hold hold = self->callbacks->hold(self);
    return hold == CONNECTION_HOLD_FOR_EVENTS || hold == CONNECTION_HOLD_FOR_REPLY;
}

/* Polls for `events`, and for whatever its state calls for. */
static void poll_for(connection *self, int events)
{
    if (self->state == CONNECTION_CLOSED) {
        return;
    }
    if (!self->input.ended && takes_lines(self)) {
        events |= UV_READABLE;
    }
    if (self->output.size > 0 || self->had_its_turn) {
        events |= UV_WRITABLE;
    }
    /* libuv reports a hang-up only as one of the events asked for. No client sends urgent data. */
    if (needs_listener(self)) {
        events |= UV_PRIORITIZED;
    }
    uv_poll_start(&self->poll, events, on_ready);
}

static bool has_hung_up(const connection *self)
{
    struct pollfd watched = {self->fd, POLLPRI, 0};
    return poll(&watched, 1, 0) > 0;
}

static void close_write(connection *self)
{
    if (!can_write(self)) {
        return;
    }
    const connection_state next = can_read(self) ? CONNECTION_WRITE_CLOSED : CONNECTION_BOTH_CLOSED;
    STATE_MOVE(&life, self->state, next);
    buffer_free(&self->output);
    shutdown(self->fd, SHUT_WR);
}

static void close_read(connection *self)
{
    const connection_state next = can_write(self) ? CONNECTION_READ_CLOSED : CONNECTION_BOTH_CLOSED;
    STATE_MOVE(&life, self->state, next);
    self->callbacks->on_input_end(self);
}

static void flush(connection *self, const int *fds, size_t fd_count)
{
    if (self->output.size == 0) {
        return;
    }
    assert(can_write(self));
    const ssize_t sent =
        channel_send(self->fd, self->output.data, self->output.size, fds, fd_count);
    if (sent < 0) {
        close_write(self);
    } else if ((size_t)sent == self->output.size) {
        buffer_free(&self->output);
    } else {
        buffer_consume(&self->output, (size_t)sent);
    }
}

static void send_line(connection *self, const buffer *line, const int *fds, size_t fd_count)
{
    if (line->failed || self->output.size + line->size > MESSAGE_MAX_REPLY_BYTES) {
        close_write(self);
    }
    if (!can_write(self)) {
        return;
    }
    buffer_append(&self->output, line->data, line->size);
    if (self->output.failed) {
        close_write(self);
        return;
    }
    flush(self, fds, fd_count);
    if (self->output.size > 0) {
        poll_for(self, 0);
    }
}

void connection_send(connection *self, const buffer *line)
{
    send_line(self, line, NULL, 0);
}

void connection_send_with_fd(connection *self, const buffer *line, int fd)
{
    assert(self->output.size == 0);
    send_line(self, line, &fd, 1);
}

static void handle_lines(connection *self)
{
    const char *line = NULL;
    size_t length = 0;
    while (takes_lines(self) && inbox_next_line(&self->input, &line, &length)) {
        self->callbacks->on_line(self, line, length);
        self->had_its_turn = !self->trusted;
    }
}

/* Handles the lines at hand, and reads once more, or for as long as anything is there. It may
 * close the connection. */
static void read_lines(connection *self, bool to_the_end)
{
    handle_lines(self);
    while (takes_lines(self) && !self->input.ended) {
        bool idle = false;
        ckptd_error error;
        if (inbox_receive(&self->input, self->fd, &idle, &error) != CKPTD_OK) {
            self->callbacks->on_bad_input(self, &error);
            connection_close(self);
            return;
        }
        handle_lines(self);
        if (idle || !to_the_end) {
            return;
        }
    }
}

static bool is_finished(const connection *self)
{
    if (needs_listener(self)) {
        return !can_write(self) || has_hung_up(self);
    }
    return !can_read(self) && self->output.size == 0 &&
           self->callbacks->hold(self) == CONNECTION_HOLD_NONE;
}

static void on_ready(uv_poll_t *handle, int status, int events)
{
    (void)events;
    connection *self = handle->data;
    const bool peer_died = status < 0; /* with replies unread */
    if (peer_died) {
        close_write(self);
    }
    flush(self, NULL, 0);
    self->had_its_turn = false;
    read_lines(self, peer_died);
    if (self->state == CONNECTION_CLOSED) {
        return;
    }
    if (self->input.ended && takes_lines(self)) {
        close_read(self);
    }
    if (peer_died || is_finished(self)) {
        connection_close(self);
    } else {
        poll_for(self, 0);
    }
}

bool connection_open(connection *self, uv_loop_t *loop, int fd, bool trusted,
                     const connection_callbacks *callbacks)
{
    *self = (connection){.callbacks = callbacks, .fd = fd, .trusted = trusted};
    if (uv_poll_init(loop, &self->poll, fd) != 0) {
        close(fd);
        return false;
    }
    self->poll.data = self;
    self->input.max_line_bytes = MESSAGE_MAX_REQUEST_BYTES;
    /* Closing a file can block for as long as whoever serves its filesystem likes. */
    self->input.ignores_fds = !trusted;
    poll_for(self, 0);
    return true;
}

void connection_resume(connection *self)
{
    poll_for(self, UV_WRITABLE);
}

void connection_catch_up(connection *self)
{
    for (int reads = 0; reads < CATCH_UP_READS && can_read(self); reads++) {
        int unread_bytes = 0;
        if (ioctl(self->fd, FIONREAD, &unread_bytes) != 0 || unread_bytes == 0) {
            break;
        }
        read_lines(self, false);
    }
    connection_resume(self);
}

void connection_end_input(connection *self)
{
    if (can_read(self)) {
        shutdown(self->fd, SHUT_RD);
    }
}

void connection_abort(connection *self)
{
    close_write(self);
    connection_end_input(self);
    poll_for(self, UV_READABLE);
}

void connection_drop_input(connection *self)
{
    connection_end_input(self);
    inbox_clear(&self->input);
    self->input.ended = true;
}

void connection_unblock(connection *self)
{
    if (is_paused(self)) {
        close_write(self);
        poll_for(self, UV_READABLE);
    }
}

static void release(uv_handle_t *handle)
{
    connection *self = handle->data;
    self->callbacks->on_release(self);
}

void connection_close(connection *self)
{
    if (self->state == CONNECTION_CLOSED) {
        return;
    }
    self->callbacks->on_close(self);
    STATE_MOVE(&life, self->state, CONNECTION_CLOSED);
    uv_close((uv_handle_t *)&self->poll, release);
    close(self->fd);
    inbox_clear(&self->input);
    buffer_free(&self->output);
}

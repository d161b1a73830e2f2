/* The thread sleeps until its owner needs a daemon, connects, and then sends and receives until the
 * daemon hangs up. To leave, it sends what is left, shuts its own side down, and waits for that.
 *
 * When something fails:
 * - No daemon can be reached, or it refuses or talks nonsense. The thread backs off and tries
 *   again. It gives up if the cause will last, or after a few attempts if no daemon was ever there.
 *   One that was there once may be restarting, so it is the caller's waits that time out.
 * - A send fails. The daemon may still be finishing what it has, as it does when it is told to
 *   stop, so nothing goes to another daemon until this one has hung up.
 * - The service is gone for good, or the daemon has lower limits than the job. The job turns to a
 *   daemon of its own. */
#include "client/lib/transport/connection.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "client/lib/base/waiter.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/state_machine.h"
#include "proto/message.h"

enum {
    FIRST_ATTEMPTS = 3, /* with no daemon ever seen, so many failures are an answer */
    MAX_LIMITED = 4,    /* after so many, it is the daemon's program that lowers the limits */
    MAX_RETRY_MS = 1000,
    SERVICE_RESTART_MS = 2000, /* its socket is gone for a moment when that unit is restarted */
    LEAVE_MS = 5000
};

#define TO(state) STATE_BIT(CONNECTION_##state)

static const state_row rows[] = {
    [CONNECTION_DOWN] = {"down", TO(CONNECTING) | TO(BACKOFF)},
    [CONNECTION_BACKOFF] = {"backing off", TO(CONNECTING) | TO(DOWN)},
    [CONNECTION_CONNECTING] = {"connecting", TO(OPENING) | TO(BACKOFF)},
    [CONNECTION_OPENING] = {"opening", TO(OPEN) | TO(UNANSWERED) | TO(DOWN)},
    [CONNECTION_OPEN] = {"open", TO(HALF_CLOSED) | TO(DOWN)},
    [CONNECTION_UNANSWERED] = {"half-closed and unanswered", TO(HALF_CLOSED) | TO(DOWN)},
    [CONNECTION_HALF_CLOSED] = {"half-closed", TO(DOWN)},
};
static const state_machine life_cycle = {"connection", rows, COUNT_OF(rows)};

static void move(connection *self, connection_state to)
{
    STATE_MOVE(&life_cycle, self->state, to);
}

static bool can_send(const connection *self)
{
    return self->state == CONNECTION_OPENING || self->state == CONNECTION_OPEN;
}

static bool has_socket(const connection *self)
{
    return can_send(self) || connection_is_half_closed(self);
}

static connection_peer no_peer(void)
{
    return (connection_peer){.fd = -1, .input.max_line_bytes = MESSAGE_MAX_REQUEST_BYTES};
}

static void close_socket(connection *self)
{
    forkguard_close(&self->peer.fd);
    inbox_clear(&self->peer.input);
    buffer_free(&self->peer.output.bytes);
    self->peer = no_peer();
    move(self, CONNECTION_DOWN);
}

/* ---- The connection's thread ---- */

static void back_off(connection *self, const ckptd_error *cause)
{
    move(self, CONNECTION_BACKOFF);
    self->problem = *cause;
    self->failures++;
    self->failures_in_a_row++;
    self->retry_at_ms =
        clock_ms() + size_min(5U << size_min(self->failures_in_a_row, 10), MAX_RETRY_MS);

    const bool will_last = cause->code == CKPTD_ERR_DENIED ||
                           cause->code == CKPTD_ERR_UNSUPPORTED ||
                           cause->code == CKPTD_ERR_PROTOCOL;
    if (will_last || (self->accepted == 0 && self->failures_in_a_row >= FIRST_ATTEMPTS)) {
        self->failures_in_a_row = 0;
        if (self->goal == CONNECTION_GREET) {
            self->goal = CONNECTION_ON_DEMAND;
        }
        self->callbacks->gave_up(self->context, cause);
    }
}

/* The job outlives a service, which may go at the last logout or with its package. */
static void connect_now(connection *self)
{
    const handle_config *config = self->sync->config;
    const uint64_t patience_ms =
        self->accepted > 0 ? size_min(SERVICE_RESTART_MS, config->timeout_ms / 4) : 0;
    move(self, CONNECTION_CONNECTING);
    sync_unlock(self->sync);
    int fd = -1;
    ckptd_error error;
    const bool failed = launcher_connect(&self->launcher, &fd, &error) != CKPTD_OK;
    const bool has_own = failed && launcher_connect_own(&self->launcher, patience_ms, &fd, &error);
    sync_lock(self->sync);
    sync_notify(self->sync);
    if (failed && !has_own) {
        back_off(self, &error);
        return;
    }

    if (has_own) {
        sync_warn(self->sync,
                  "%s: the service on %s is gone, so this job uses a daemon of its own, which "
                  "does not outlive the job",
                  config->run_path, connection_socket_path(self));
        launcher_leave_service(&self->launcher);
    }
    self->peer.fd = fd;
    move(self, CONNECTION_OPENING);
}

/* `cause` has CKPTD_OK if it was the daemon that hung up. */
static void disconnect(connection *self, ckptd_error *cause)
{
    if (self->peer.limited != LIMIT_REFUSAL_NONE) {
        self->limited_in_a_row++;
        if (self->peer.limited == LIMIT_REFUSAL_STAYING && launcher_move_aside(&self->launcher)) {
            sync_warn(self->sync, "%s: %s, so this job uses a daemon on %s",
                      self->sync->config->run_path, cause->message, connection_socket_path(self));
        }
        cause->code = CKPTD_OK; /* the next attempt meets another daemon */
    } else if (cause->code == CKPTD_OK && !connection_is_accepted(self)) {
        error_format(cause, CKPTD_ERR_DAEMON, "the daemon on %s hung up without an answer",
                     connection_socket_path(self));
        connection_point_to_log(self, cause);
    }
    self->callbacks->lost(self->context);
    close_socket(self);
    if (cause->code != CKPTD_OK) {
        back_off(self, cause);
    }
    sync_notify(self->sync);
}

static void half_close(connection *self)
{
    move(self, self->state == CONNECTION_OPEN ? CONNECTION_HALF_CLOSED : CONNECTION_UNANSWERED);
    shutdown(self->peer.fd, SHUT_WR);
}

/* Sends until there is no more, or the socket is full. */
static void send_all(connection *self)
{
    outgoing *output = &self->peer.output;
    for (;;) {
        if (output->bytes.size == 0) {
            self->callbacks->compose(self->context, output);
        }
        if (output->bytes.failed) {
            break;
        }
        if (output->bytes.size == 0) {
            if (self->goal == CONNECTION_LEAVE) {
                break;
            }
            return;
        }
        const ssize_t sent = channel_send(self->peer.fd, output->bytes.data, output->bytes.size,
                                          output->fds, output->fd_count);
        if (sent < 0) {
            break;
        }
        if (sent == 0) {
            return;
        }
        output->fd_count = 0;
        buffer_consume(&output->bytes, (size_t)sent);
        if (output->bytes.size == 0) {
            self->callbacks->sent(self->context);
        }
    }
    half_close(self);
}

static void receive_once(connection *self)
{
    inbox *input = &self->peer.input;
    bool idle = false;
    ckptd_error error;
    ckptd_code code = inbox_receive(input, self->peer.fd, &idle, &error);
    const char *line = NULL;
    size_t length = 0;
    while (code == CKPTD_OK && !input->ended && inbox_next_line(input, &line, &length)) {
        code = self->callbacks->received(self->context, line, length, &error);
    }
    if (code != CKPTD_OK || input->ended) {
        error.code = code;
        disconnect(self, &error);
    }
}

/* Until the socket or connection_wake needs it. A timeout of -1 is none. */
static void sleep_unlocked(connection *self, int timeout_ms)
{
    const bool has_output = can_send(self) && self->peer.output.bytes.size > 0;
    struct pollfd watched[] = {{self->wake_fd, POLLIN, 0},
                               {self->peer.fd, (short)(POLLIN | (has_output ? POLLOUT : 0)), 0}};
    sync_unlock(self->sync);
    poll(watched, COUNT_OF(watched), timeout_ms);
    eventfd_t ignored = 0;
    eventfd_read(watched[0].fd, &ignored);
    sync_lock(self->sync);
}

static void take_turn(connection *self)
{
    const bool has_work = self->callbacks->review(self->context);
    if (has_socket(self)) {
        if (can_send(self)) {
            send_all(self);
        }
        sleep_unlocked(self, -1);
        receive_once(self);
        return;
    }
    assert(self->peer.fd < 0);
    const uint64_t now_ms = clock_ms();
    if (self->goal == CONNECTION_LEAVE || (self->goal == CONNECTION_ON_DEMAND && !has_work)) {
        sleep_unlocked(self, -1);
    } else if (self->state == CONNECTION_BACKOFF && now_ms < self->retry_at_ms) {
        sleep_unlocked(self, (int)(self->retry_at_ms - now_ms));
    } else {
        connect_now(self);
    }
}

static void *run_turns(void *argument)
{
    connection *self = argument;
    sync_lock(self->sync);
    while (!self->sync->stopping) {
        take_turn(self);
    }
    sync_unlock(self->sync);
    return NULL;
}

void connection_note_accepted(connection *self, int64_t pid, bool is_self_started)
{
    /* A daemon that answers twice is not a bug in this process. */
    if (!connection_is_accepted(self)) {
        move(self, self->state == CONNECTION_OPENING ? CONNECTION_OPEN : CONNECTION_HALF_CLOSED);
    }
    if (self->goal == CONNECTION_GREET) {
        self->goal = CONNECTION_ON_DEMAND;
    }
    self->peer.pid = pid;
    self->peer.is_self_started = is_self_started;
    self->accepted++;
    self->failures_in_a_row = self->limited_in_a_row = 0;
    self->problem.code = CKPTD_OK;
}

void connection_note_limited(connection *self, bool is_draining)
{
    if (connection_minds_limits(self)) {
        self->peer.limited = is_draining ? LIMIT_REFUSAL_DRAINING : LIMIT_REFUSAL_STAYING;
    }
}

int connection_take_fd(connection *self)
{
    return inbox_take_fd(&self->peer.input);
}

/* ---- The caller's thread ---- */

void connection_init(connection *self, handle_sync *sync, const connection_callbacks *callbacks,
                     void *context)
{
    *self = (connection){
        .sync = sync, .callbacks = callbacks, .context = context, .wake_fd = -1, .peer = no_peer()};
}

ckptd_code connection_locate(connection *self, const char *socket_path, const char *daemon_path,
                             ckptd_error *error)
{
    assert(!self->thread.started);
    return launcher_init(&self->launcher, socket_path, daemon_path, error);
}

ckptd_code connection_start(connection *self, ckptd_error *error)
{
    forkguard_begin();
    self->wake_fd = forkguard_end(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (self->wake_fd < 0) {
        return error_errno(error, errno, "making an eventfd");
    }
    return library_thread_start(&self->thread, "ckptd-link", run_turns, self, error);
}

void connection_stop(connection *self)
{
    sync_lock(self->sync);
    assert(self->sync->stopping);
    connection_wake(self);
    sync_unlock(self->sync);
    library_thread_join(&self->thread);

    sync_lock(self->sync);
    if (has_socket(self)) {
        close_socket(self);
    }
    forkguard_close(&self->wake_fd);
    launcher_free(&self->launcher);
    sync_unlock(self->sync);
}

void connection_wake(connection *self)
{
    if (self->state == CONNECTION_BACKOFF) {
        move(self, CONNECTION_DOWN);
    }
    if (self->wake_fd >= 0) {
        eventfd_write(self->wake_fd, 1);
    }
}

ckptd_code connection_ensure(connection *self, uint64_t patience_ms, ckptd_error *error)
{
    if (self->accepted > 0) {
        return CKPTD_OK;
    }
    if (self->goal == CONNECTION_ON_DEMAND) {
        self->goal = CONNECTION_GREET;
    }
    connection_wake(self);
    waiter wait = waiter_begin(self->sync);
    while (self->goal == CONNECTION_GREET) {
        /* One that has refused before is likely to again, so it gets longer. */
        if (self->failures > 0) {
            patience_ms = size_max(patience_ms, MAX_RETRY_MS);
        }
        if (has_socket(self) &&
            waiter_elapsed_ms(&wait) >= size_min(patience_ms, self->sync->config->timeout_ms / 2)) {
            return CKPTD_OK;
        }
        TRY(waiter_pause(&wait, "a daemon", error));
    }
    if (self->accepted > 0) {
        return CKPTD_OK;
    }
    if (self->goal == CONNECTION_LEAVE) {
        return sync_check_not_replaced(self->sync, error);
    }
    *error = self->problem;
    return error_code(error);
}

void connection_leave(connection *self, const ckptd_hooks *hooks)
{
    self->goal = CONNECTION_LEAVE;
    connection_wake(self);
    waiter wait = waiter_begin_with(self->sync, hooks);
    ckptd_error ignored;
    while (connection_is_accepted(self) && waiter_elapsed_ms(&wait) < LEAVE_MS) {
        if (waiter_pause(&wait, "the daemon to tidy up", &ignored) != CKPTD_OK) {
            return;
        }
    }
}

/* ---- Any thread ---- */

bool connection_is_accepted(const connection *self)
{
    return self->state == CONNECTION_OPEN || self->state == CONNECTION_HALF_CLOSED;
}

bool connection_is_half_closed(const connection *self)
{
    return self->state == CONNECTION_UNANSWERED || self->state == CONNECTION_HALF_CLOSED;
}

bool connection_minds_limits(const connection *self)
{
    return self->launcher.program != NULL && self->limited_in_a_row < MAX_LIMITED;
}

const char *connection_socket_path(const connection *self)
{
    return self->launcher.place.socket.sun_path;
}

void connection_point_to_log(const connection *self, ckptd_error *error)
{
    const bool may_be_self_started =
        connection_is_accepted(self) ? self->peer.is_self_started : self->launcher.program != NULL;
    if (self->launcher.place.is_service || may_be_self_started) {
        error_format_suffix(error, " (see %s)", self->launcher.log.text);
    }
}

void connection_explain(const connection *self, ckptd_error *error)
{
    const char *path = connection_socket_path(self);
    if (connection_is_accepted(self)) {
        error_format_suffix(error,
                            "; the daemon (pid %" PRId64 ") on %s is connected, so it is stopped "
                            "or the disk hangs: see `ckptctl status`",
                            self->peer.pid, path);
        connection_point_to_log(self, error);
    } else if (has_socket(self)) {
        error_format_suffix(error, "; the daemon on %s has not answered", path);
        connection_point_to_log(self, error);
    } else if (self->problem.code != CKPTD_OK) {
        error_format_suffix(error, "; %s", self->problem.message);
    }
}

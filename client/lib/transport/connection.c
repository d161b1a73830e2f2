#include "client/lib/transport/connection.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "client/lib/session/daemon_replies.h"
#include "client/lib/session/daemon_requests.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/thread.h"

enum {
    FIRST_ATTEMPTS = 3, /* with no daemon ever seen, so many failures are an answer */
    MAX_LIMITED = 4,    /* after so many, it is the daemon's program that lowers the limits */
    MAX_RETRY_MS = 1000,
    SERVICE_RESTART_MS = 2000, /* its socket is gone for a moment when that unit is restarted */
    GOODBYE_MS = 5000
};

static void reset_conversation(conversation *talk)
{
    forkguard_close(&talk->fd);
    inbox_clear(&talk->input);
    buffer_free(&talk->output);
    *talk = (conversation){.fd = -1, .input.max_line_bytes = MESSAGE_MAX_REQUEST_BYTES};
}

/* A daemon that was there once may be restarting, so saves are held for it without end; it is the
 * caller's waits that time out. */
static void note_failed_attempt(ckptd *handle, const ckptd_error *cause)
{
    connection_state *link = &handle->link;
    link->problem = *cause;
    link->failures++;
    link->failures_in_a_row++;
    link->retry_at_ms =
        clock_ms() + size_min(5U << size_min(link->failures_in_a_row, 10), MAX_RETRY_MS);
    const bool lasting = cause->code == CKPTD_ERR_DENIED || cause->code == CKPTD_ERR_UNSUPPORTED ||
                         cause->code == CKPTD_ERR_PROTOCOL;
    if (lasting || (!link->ever_answered && link->failures_in_a_row >= FIRST_ATTEMPTS)) {
        link->failures_in_a_row = 0;
        daemon_requests_give_up(handle, cause);
    }
    pthread_cond_broadcast(&handle->changed);
}

/* The job outlives a service, which may go at the last logout or with its package. */
static void connect_now(ckptd *handle)
{
    connection_state *link = &handle->link;
    const uint64_t patience_ms =
        link->ever_answered ? size_min(SERVICE_RESTART_MS, handle->timeout_ms / 4) : 0;
    pthread_mutex_unlock(&handle->mutex);
    int fd = -1;
    ckptd_error error;
    const bool failed = launcher_connect(&link->daemon, &fd, &error) != CKPTD_OK;
    const bool has_own = failed && launcher_connect_own(&link->daemon, patience_ms, &fd, &error);
    pthread_mutex_lock(&handle->mutex);
    link->talk.fd = fd;
    if (has_own) {
        handle_warn(handle,
                    "%s: the service on %s is gone, so this job uses a daemon of its own, which "
                    "does not outlive the job",
                    handle->run.path, link->daemon.place.socket.sun_path);
        launcher_leave_service(&link->daemon);
    } else if (failed) {
        note_failed_attempt(handle, &error);
    }
    pthread_cond_broadcast(&handle->changed);
}

bool connection_minds_limits(const ckptd *handle)
{
    return handle->link.daemon.program != NULL && handle->link.limited_in_a_row < MAX_LIMITED;
}

static void avoid_limited_daemon(ckptd *handle)
{
    connection_state *link = &handle->link;
    link->limited_in_a_row++;
    if (!link->talk.is_draining && launcher_move_aside(&link->daemon)) {
        handle_warn(handle, "%s: %s, so this job uses a daemon on %s", handle->run.path,
                    link->talk.refusal.message, link->daemon.place.socket.sun_path);
    }
}

static void hang_up(ckptd *handle)
{
    conversation *talk = &handle->link.talk;
    ckptd_error cause = talk->refusal;
    if (talk->is_limited) {
        avoid_limited_daemon(handle);
        cause.code = CKPTD_OK;
    } else if (cause.code == CKPTD_OK && !talk->open_answered) {
        error_format(&cause, CKPTD_ERR_DAEMON, "the daemon on %s hung up without an answer",
                     handle->link.daemon.place.socket.sun_path);
        connection_point_to_log(handle, &cause);
    }
    daemon_requests_rewind(handle);
    reset_conversation(talk);
    handle->stats.daemon_pid = 0;
    if (cause.code != CKPTD_OK) {
        note_failed_attempt(handle, &cause);
    }
    pthread_cond_broadcast(&handle->changed);
}

static void note_sent(ckptd *handle)
{
    pending *save = ledger_find(&handle->saves, handle->link.talk.output_sequence);
    handle->link.talk.output_sequence = 0;
    if (save != NULL) {
        save->stage = PENDING_SENT;
        save->was_sent = true;
        pthread_cond_broadcast(&handle->changed);
    }
}

/* After a failed send the daemon may still be finishing what it has, as it does when it is told to
 * stop. Nothing goes to another daemon until this one has hung up. */
static void speak(ckptd *handle)
{
    conversation *talk = &handle->link.talk;
    while (!talk->mute) {
        if (talk->output.size == 0) {
            daemon_requests_compose(handle);
        }
        if (talk->output.size == 0 && !talk->output.failed && !handle->link.goodbye_wanted) {
            return;
        }
        const ssize_t sent = talk->output.size == 0 || talk->output.failed
                                 ? -1
                                 : channel_send(talk->fd, talk->output.data, talk->output.size,
                                                talk->output_fds, talk->output_fd_count);
        if (sent == 0) {
            return;
        }
        if (sent < 0) {
            talk->mute = true;
            shutdown(talk->fd, SHUT_WR);
            return;
        }
        talk->output_fd_count = 0;
        buffer_consume(&talk->output, (size_t)sent);
        if (talk->output.size == 0) {
            note_sent(handle);
        }
    }
}

static void listen_once(ckptd *handle)
{
    conversation *talk = &handle->link.talk;
    bool idle = false;
    ckptd_error error;
    ckptd_code code = inbox_receive(&talk->input, talk->fd, &idle, &error);
    const char *line = NULL;
    size_t length = 0;
    while (code == CKPTD_OK && !talk->input.ended &&
           inbox_next_line(&talk->input, &line, &length)) {
        code = daemon_replies_take(handle, line, length, &error);
    }
    if (code != CKPTD_OK) {
        talk->refusal = error;
    }
    if (code != CKPTD_OK || talk->input.ended) {
        hang_up(handle);
    }
}

static void sleep_until_needed(ckptd *handle, int timeout_ms)
{
    const conversation *talk = &handle->link.talk;
    const bool has_output = talk->output.size > 0 && !talk->mute;
    struct pollfd watched[] = {{handle->link.wake_fd, POLLIN, 0},
                               {talk->fd, (short)(POLLIN | (has_output ? POLLOUT : 0)), 0}};
    pthread_mutex_unlock(&handle->mutex);
    poll(watched, COUNT_OF(watched), timeout_ms);
    eventfd_t ignored = 0;
    eventfd_read(watched[0].fd, &ignored);
    pthread_mutex_lock(&handle->mutex);
}

static void *run_link(void *argument)
{
    ckptd *handle = argument;
    connection_state *link = &handle->link;
    pthread_mutex_lock(&handle->mutex);
    while (!handle->stopping) {
        const uint64_t now_ms = clock_ms();
        daemon_requests_sweep(handle);
        if (link->talk.fd >= 0) {
            speak(handle);
            sleep_until_needed(handle, -1);
            listen_once(handle);
        } else if (link->goodbye_wanted || !daemon_requests_has_business(handle)) {
            sleep_until_needed(handle, -1);
        } else if (now_ms < link->retry_at_ms) {
            sleep_until_needed(handle, (int)(link->retry_at_ms - now_ms));
        } else {
            connect_now(handle);
        }
    }
    pthread_mutex_unlock(&handle->mutex);
    return NULL;
}

ckptd_code connection_start(ckptd *handle, ckptd_error *error)
{
    connection_state *link = &handle->link;
    reset_conversation(&link->talk);
    forkguard_begin();
    link->wake_fd = forkguard_end(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (link->wake_fd < 0) {
        return error_errno(error, errno, "making an eventfd");
    }
    TRY(thread_start(&link->thread, "ckptd-link", run_link, handle, error));
    link->started = true;
    return CKPTD_OK;
}

void connection_finish(ckptd *handle)
{
    reset_conversation(&handle->link.talk);
    forkguard_close(&handle->link.wake_fd);
    launcher_free(&handle->link.daemon);
}

void connection_wake(ckptd *handle)
{
    handle->link.retry_at_ms = 0;
    if (handle->link.wake_fd >= 0) {
        eventfd_write(handle->link.wake_fd, 1);
    }
}

ckptd_code connection_ensure(ckptd *handle, uint64_t patience_ms, ckptd_error *error)
{
    connection_state *link = &handle->link;
    if (link->ever_answered) {
        return CKPTD_OK;
    }
    link->connect_wanted = true;
    connection_wake(handle);
    waiter wait = handle_waiter(handle);
    while (link->connect_wanted) {
        /* One that has refused before is likely to again, so it gets longer. */
        const uint64_t limit_ms =
            link->failures > 0 ? size_max(patience_ms, MAX_RETRY_MS) : patience_ms;
        if (link->talk.fd >= 0 &&
            clock_ms() - wait.began_ms >= size_min(limit_ms, handle->timeout_ms / 2)) {
            return CKPTD_OK;
        }
        TRY(handle_pause(handle, &wait, "a daemon", error));
    }
    if (link->ever_answered) {
        return CKPTD_OK;
    }
    *error = link->problem;
    return error_code(error);
}

void connection_say_goodbye(ckptd *handle, const ckptd_hooks *hooks)
{
    handle->link.goodbye_wanted = true;
    connection_wake(handle);
    waiter wait = handle_waiter(handle);
    wait.hooks = hooks;
    ckptd_error ignored;
    while (handle->link.talk.open_answered && clock_ms() - wait.began_ms < GOODBYE_MS &&
           handle_pause(handle, &wait, "the daemon to tidy up", &ignored) == CKPTD_OK) {
    }
}

void connection_point_to_log(const ckptd *handle, ckptd_error *error)
{
    const connection_state *link = &handle->link;
    const bool may_be_self_started =
        link->talk.open_answered ? link->talk.self_started : link->daemon.program != NULL;
    if (link->daemon.place.is_service || may_be_self_started) {
        error_format_suffix(error, " (see %s)", link->daemon.log.text);
    }
}

void connection_explain(const ckptd *handle, ckptd_error *error)
{
    const connection_state *link = &handle->link;
    const char *path = link->daemon.place.socket.sun_path;
    if (link->talk.open_answered) {
        error_format_suffix(error,
                            "; the daemon (pid %" PRId64
                            ") on %s is connected, so it is stopped or "
                            "the disk hangs: see `ckptctl status`",
                            handle->stats.daemon_pid, path);
        connection_point_to_log(handle, error);
    } else if (link->talk.fd >= 0) {
        error_format_suffix(error, "; the daemon on %s has not answered", path);
        connection_point_to_log(handle, error);
    } else if (link->problem.code != CKPTD_OK) {
        error_format_suffix(error, "; %s", link->problem.message);
    }
}

#include "daemon/os/systemd_notify.h"

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/session/session.h"

/* As long as the units' TimeoutStopSec. */
#define EXTENSION "EXTEND_TIMEOUT_USEC=120000000"

/* 0 if it is not set to a number. */
static uint64_t read_variable(const char *name)
{
    const char *text = getenv(name);
    uint64_t value = 0;
    const char *rest = text != NULL ? text_parse_count(text, &value) : NULL;
    return rest != NULL && *rest == '\0' ? value : 0;
}

ckptd_code systemd_notify_open(notifier *self, ckptd_error *error)
{
    *self = (notifier){.fd = -1, .name.sun_family = AF_UNIX};
    const char *path = getenv("NOTIFY_SOCKET");
    if (path == NULL || path[0] == '\0') {
        return CKPTD_OK;
    }
    const size_t length = strlen(path);
    if ((path[0] != '/' && path[0] != '@') || length >= sizeof self->name.sun_path) {
        return error_set(error, CKPTD_ERR_INVALID, "NOTIFY_SOCKET is '%s', not a Unix socket",
                         path);
    }
    memcpy(self->name.sun_path, path, length + 1);
    if (path[0] == '@') {
        self->name.sun_path[0] = '\0';
    }
    self->name_bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
    const uint64_t watched_pid = read_variable("WATCHDOG_PID");
    const uint64_t watchdog_us = read_variable("WATCHDOG_USEC");
    if (watchdog_us > 0 && (watched_pid == 0 || watched_pid == (uint64_t)getpid())) {
        self->ping_every_ms = size_max(watchdog_us / 4000, 1);
    }
    self->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return self->fd >= 0 ? CKPTD_OK : error_errno(error, errno, "making a socket for systemd");
}

static bool tell(const notifier *self, const char *text)
{
    return sendto(self->fd, text, strlen(text), MSG_NOSIGNAL, (const struct sockaddr *)&self->name,
                  self->name_bytes) >= 0;
}

static void describe(const server *owner, char *text, size_t size)
{
    size_t unwritten = 0;
    const run *each = NULL;
    TAILQ_FOREACH (each, &owner->runs, link) {
        unwritten += each->queued + (each->held != NULL);
    }
    snprintf(text, size, "STATUS=%s %zu run%s, %zu save%s not yet durable; memory %s of %s",
             owner->draining ? "Finishing" : "Serving", owner->run_count,
             owner->run_count == 1 ? "" : "s", unwritten, unwritten == 1 ? "" : "s",
             text_size(owner->granted_bytes + owner->spare_bytes).text,
             text_size(owner->config->memory_bytes).text);
}

/* A number that changes when any run moves on. The wait for other ranks counts, since it has a
 * timeout of its own that their progress renews. */
static uint64_t mark_progress(const server *owner)
{
    static const uint64_t mixer = 1000003;
    uint64_t mark = 0;
    const run *each = NULL;
    TAILQ_FOREACH (each, &owner->runs, link) {
        mark = ((mark * mixer + each->queued) * mixer + each->activity + 1) * mixer;
        const save *work = TAILQ_FIRST(&each->queue);
        if (work != NULL) {
            mark += atomic_load(&work->done_bytes) + atomic_load(&work->beats);
        }
    }
    return mark;
}

void systemd_notify_review(notifier *self, const server *owner)
{
    if (self->fd < 0) {
        return;
    }
    char status[SYSTEMD_NOTIFY_STATUS_BYTES];
    describe(owner, status, sizeof status);
    if (strcmp(status, self->told_status) != 0 && tell(self, status)) {
        memcpy(self->told_status, status, sizeof status);
    }
    self->told_ready = self->told_ready || tell(self, "READY=1");
    const uint64_t now_ms = clock_ms();
    if (self->ping_every_ms > 0 && now_ms - self->pinged_ms >= self->ping_every_ms &&
        tell(self, "WATCHDOG=1")) {
        self->pinged_ms = now_ms;
    }
    if (owner->draining) {
        self->told_stopping = self->told_stopping || tell(self, "STOPPING=1");
        const uint64_t progress = mark_progress(owner);
        if (progress != self->told_progress && tell(self, EXTENSION)) {
            self->told_progress = progress;
        }
    }
}

void systemd_notify_failure(const char *message)
{
    notifier self;
    ckptd_error ignored;
    if (systemd_notify_open(&self, &ignored) == CKPTD_OK && self.fd >= 0) {
        char status[CKPTD_MESSAGE_BYTES + sizeof "STATUS="];
        snprintf(status, sizeof status, "STATUS=%.*s", (int)strcspn(message, "\n"), message);
        text_repair_utf8(status);
        tell(&self, status);
    }
    systemd_notify_close(&self);
}

void systemd_notify_close(notifier *self)
{
    if (self->fd >= 0) {
        close(self->fd);
        self->fd = -1;
    }
}

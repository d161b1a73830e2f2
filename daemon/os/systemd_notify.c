#include "daemon/os/systemd_notify.h"

#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/size.h"
#include "common/util/text.h"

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

ckptd_code systemd_notify_open(systemd_notifier *self, ckptd_error *error)
{
    *self = (systemd_notifier){.fd = -1, .name.sun_family = AF_UNIX};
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

static bool tell(const systemd_notifier *self, const char *text)
{
    return sendto(self->fd, text, strlen(text), MSG_NOSIGNAL, (const struct sockaddr *)&self->name,
                  self->name_bytes) >= 0;
}

static void describe(const server_summary *summary, char *text, size_t size)
{
    snprintf(text, size, "STATUS=%s %zu run%s, %zu save%s not yet durable; memory %s of %s",
             summary->stopping ? "Finishing" : "Serving", summary->run_count,
             summary->run_count == 1 ? "" : "s", summary->unfinished_count,
             summary->unfinished_count == 1 ? "" : "s", text_size(summary->used_bytes).text,
             text_size(summary->budget_bytes).text);
}

void systemd_notify_update(systemd_notifier *self, const server_summary *summary)
{
    if (self->fd < 0) {
        return;
    }
    char status[SYSTEMD_NOTIFY_STATUS_BYTES];
    describe(summary, status, sizeof status);
    if (strcmp(status, self->told_status) != 0 && tell(self, status)) {
        memcpy(self->told_status, status, sizeof status);
    }
    self->told_ready = self->told_ready || tell(self, "READY=1");
    const uint64_t now_ms = clock_ms();
    if (self->ping_every_ms > 0 && now_ms - self->pinged_ms >= self->ping_every_ms &&
        tell(self, "WATCHDOG=1")) {
        self->pinged_ms = now_ms;
    }
    if (summary->stopping) {
        self->told_stopping = self->told_stopping || tell(self, "STOPPING=1");
        if (summary->progress_mark != self->told_progress && tell(self, EXTENSION)) {
            self->told_progress = summary->progress_mark;
        }
    }
}

void systemd_notify_failure(const char *message)
{
    systemd_notifier self;
    ckptd_error ignored;
    if (systemd_notify_open(&self, &ignored) == CKPTD_OK && self.fd >= 0) {
        char status[CKPTD_MESSAGE_BYTES + sizeof "STATUS="];
        snprintf(status, sizeof status, "STATUS=%.*s", (int)strcspn(message, "\n"), message);
        text_repair_utf8(status);
        tell(&self, status);
    }
    systemd_notify_close(&self);
}

void systemd_notify_close(systemd_notifier *self)
{
    if (self->fd >= 0) {
        close(self->fd);
        self->fd = -1;
    }
}

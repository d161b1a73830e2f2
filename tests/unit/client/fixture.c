#include "tests/unit/client/fixture.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "proto/message.h"

handle_sync test_sync;

static void explain_nothing(void *context, ckptd_error *error)
{
    (void)context;
    (void)error;
}

static char warnings[8192];

static void keep_warning(void *user, const char *message)
{
    (void)user;
    const size_t used = strlen(warnings);
    snprintf(warnings + used, sizeof warnings - used, "%s\n", message);
}

void fixture_init_sync(void)
{
    static const handle_config config = {.run_path = "run",
                                         .hooks.warn = keep_warning,
                                         .timeout_ms = 30000,
                                         .copy_threads = 1,
                                         .ranks = 1};
    sync_init(&test_sync, &config, explain_nothing, NULL);
}

void fixture_stop_threads(void)
{
    sync_lock(&test_sync);
    test_sync.stopping = true;
    sync_notify(&test_sync);
    sync_unlock(&test_sync);
}

bool fixture_was_warned(const char *text)
{
    sync_unlock_and_warn(&test_sync);
    sync_lock(&test_sync);
    return strstr(warnings, text) != NULL;
}

void fixture_pause(void)
{
    sync_unlock(&test_sync);
    clock_sleep_ms(1);
    sync_lock(&test_sync);
}

void mock_init(mock_daemon *self)
{
    *self = (mock_daemon){.folder = "/tmp/ckptd-unit-XXXXXX",
                          .place.socket.sun_family = AF_UNIX,
                          .listen_fd = -1,
                          .fd = -1,
                          .input.max_line_bytes = MESSAGE_MAX_REQUEST_BYTES};
    cr_assert_not_null(mkdtemp(self->folder));
    snprintf(self->place.socket.sun_path, sizeof self->place.socket.sun_path, "%s/socket",
             self->folder);
    setenv("CKPTD_AUTOSTART", "0", 1);
}

void mock_free(mock_daemon *self)
{
    mock_hang_up(self);
    if (self->listen_fd >= 0) {
        close(self->listen_fd);
    }
    unlink(self->place.socket.sun_path);
    rmdir(self->folder);
}

void mock_listen(mock_daemon *self)
{
    const struct sockaddr_un *path = &self->place.socket;
    self->listen_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (self->listen_fd < 0 ||
        bind(self->listen_fd, (const struct sockaddr *)path, sizeof *path) != 0 ||
        listen(self->listen_fd, 4) != 0) {
        cr_assert_fail("cannot listen on %s", path->sun_path);
    }
}

static void await_readable(int fd)
{
    struct pollfd watched = {fd, POLLIN, 0};
    sync_unlock(&test_sync);
    const int ready = poll(&watched, 1, 30000);
    sync_lock(&test_sync);
    cr_assert_eq(ready, 1, "the client stayed silent");
}

void mock_accept(mock_daemon *self)
{
    await_readable(self->listen_fd);
    self->fd = accept4(self->listen_fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    cr_assert_geq(self->fd, 0);
}

const char *mock_read(mock_daemon *self)
{
    static char copy[4096];
    const char *line = NULL;
    size_t length = 0;
    while (!inbox_next_line(&self->input, &line, &length)) {
        if (self->input.ended) {
            return NULL;
        }
        await_readable(self->fd);
        bool idle = false;
        ckptd_error error;
        cr_assert_eq(inbox_receive(&self->input, self->fd, &idle, &error), CKPTD_OK);
    }
    snprintf(copy, sizeof copy, "%.*s", (int)length, line);
    return copy;
}

void mock_write(mock_daemon *self, const char *line)
{
    cr_assert_gt(dprintf(self->fd, "%s\n", line), 0);
}

void mock_hang_up(mock_daemon *self)
{
    if (self->fd >= 0) {
        close(self->fd);
    }
    self->fd = -1;
    inbox_clear(&self->input);
}

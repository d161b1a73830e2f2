#include "daemon/ipc/systemd_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "proto/channel.h"
#include "proto/replies.h"

enum {
    PASSED_FD = 3,
    /* It also spaces out the starts, so that systemd does not give the socket up as a runaway. */
    REFUSING_MS = 1000
};

static bool is_for_this_process(void)
{
    const char *text = getenv("LISTEN_PID");
    uint64_t pid = 0;
    return text != NULL && text_parse_count(text, &pid) != NULL && pid == (uint64_t)getpid();
}

static int read_option(int name)
{
    int value = -1;
    socklen_t size = sizeof value;
    return getsockopt(PASSED_FD, SOL_SOCKET, name, &value, &size) == 0 ? value : -1;
}

ckptd_code systemd_socket_take(int *fd, address *place, ckptd_error *error)
{
    *fd = -1;
    const char *count = getenv("LISTEN_FDS");
    if (count == NULL || strcmp(count, "0") == 0 || !is_for_this_process()) {
        return CKPTD_OK;
    }
    if (strcmp(count, "1") != 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "LISTEN_FDS is '%s': the socket unit must have one ListenStream=", count);
    }
    *place = (address){.is_service = true};
    socklen_t size = sizeof place->socket;
    if (read_option(SO_TYPE) != SOCK_STREAM || read_option(SO_ACCEPTCONN) != 1 ||
        getsockname(PASSED_FD, (struct sockaddr *)&place->socket, &size) != 0 ||
        place->socket.sun_family != AF_UNIX || place->socket.sun_path[0] != '/' ||
        size > sizeof place->socket) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "LISTEN_FDS passes no listening Unix stream socket: the socket unit needs "
                         "ListenStream=/PATH and Accept=no");
    }
    if (fcntl(PASSED_FD, F_SETFL, O_NONBLOCK) != 0 || fcntl(PASSED_FD, F_SETFD, FD_CLOEXEC) != 0) {
        return error_errno(error, errno, "taking the socket %s", place->socket.sun_path);
    }
    *fd = PASSED_FD;
    return CKPTD_OK;
}

static void compose_refusal(const ckptd_error *cause, buffer *text)
{
    reply_message refusal = {.op = REQUEST_NONE};
    error_format(&refusal.error, CKPTD_ERR_DAEMON, "it cannot start: %s", cause->message);
    reply_encode(&refusal, text);
}

void systemd_socket_refuse(const ckptd_error *cause)
{
    int fd = -1;
    address place;
    ckptd_error ignored;
    if (systemd_socket_take(&fd, &place, &ignored) != CKPTD_OK || fd < 0) {
        return;
    }
    buffer text = {0};
    compose_refusal(cause, &text);
    const uint64_t deadline_ms = clock_ms() + REFUSING_MS;
    for (uint64_t now_ms = clock_ms(); now_ms < deadline_ms && !text.failed; now_ms = clock_ms()) {
        poll(&(struct pollfd){fd, POLLIN, 0}, 1, (int)(deadline_ms - now_ms));
        const int client = accept4(fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (client >= 0) {
            channel_send(client, text.data, text.size, NULL, 0);
            close(client);
        }
    }
    buffer_free(&text);
}

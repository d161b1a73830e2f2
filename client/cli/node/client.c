#include "client/cli/node/client.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/cli/ui/alloc.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "proto/message.h"

int client_probe_socket(const address *place)
{
    const int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return errno;
    }
    const int number =
        connect(fd, (const struct sockaddr *)&place->socket, sizeof place->socket) == 0 ? 0 : errno;
    close(fd);
    return number;
}

static ckptd_code connect_to(const address *place, int *fd, ckptd_error *error)
{
    const ckptd_code code = address_peek(place, fd, error);
    if (code == CKPTD_ERR_NOT_FOUND && place->is_service &&
        client_probe_socket(place) == ECONNREFUSED) {
        return error_set(error, CKPTD_ERR_DAEMON,
                         "nothing listens on the service's socket %s; " CLIENT_START_SERVICE,
                         place->socket.sun_path);
    }
    return code;
}

ckptd_code client_open(client *self, const address *place, ckptd_error *error)
{
    *self = (client){.place = *place,
                     .fd = -1,
                     .input.max_line_bytes = MESSAGE_MAX_REPLY_BYTES,
                     .owner = (uid_t)-1};
    TRY(connect_to(place, &self->fd, error));
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(self->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
        return error_errno(error, errno, "asking who listens on %s", place->socket.sun_path);
    }
    self->owner = peer.uid;
    return CKPTD_OK;
}

void client_send(const client *self, const request_message *request)
{
    buffer line = {0};
    request_encode(request, &line);
    channel_send(self->fd, alloc_text(&line), line.size, NULL, 0);
    buffer_free(&line);
}

ckptd_code client_query_status(const char *socket_path, uint64_t timeout_ms, cJSON **status,
                               ckptd_error *error)
{
    buffer line = {0};
    request_encode(&(request_message){.op = REQUEST_STATUS}, &line);
    char *reply = NULL;
    const ckptd_code code = ckptd_query(socket_path, alloc_text(&line), timeout_ms, &reply, error);
    buffer_free(&line);
    TRY(code);
    *status = cJSON_Parse(reply);
    free(reply);
    return CKPTD_OK;
}

ckptd_code client_timed_out(const address *place, uint64_t timeout_ms, ckptd_error *error)
{
    return error_set(error, CKPTD_ERR_TIMEOUT, "the daemon on %s did not answer within %g s",
                     place->socket.sun_path, (double)timeout_ms / 1000);
}

ckptd_code client_read_line(client *self, uint64_t timeout_ms, cJSON **message, ckptd_error *error)
{
    *message = NULL;
    const char *path = self->place.socket.sun_path;
    const uint64_t began_ms = clock_ms();
    const char *line = NULL;
    size_t length = 0;
    while (!inbox_next_line(&self->input, &line, &length)) {
        const uint64_t waited_ms = clock_ms() - began_ms;
        if (self->input.ended) {
            return CKPTD_OK;
        }
        if (waited_ms >= timeout_ms) {
            return client_timed_out(&self->place, timeout_ms, error);
        }
        poll(&(struct pollfd){self->fd, POLLIN, 0}, 1,
             (int)size_min(timeout_ms - waited_ms, INT_MAX));
        bool idle = false;
        if (inbox_receive(&self->input, self->fd, &idle, error) != CKPTD_OK) {
            return error_prefix(error, "the reply on %s", path);
        }
    }
    if (json_parse(line, length, CKPTD_ERR_PROTOCOL, message, error) != CKPTD_OK) {
        return error_prefix(error, "the reply on %s", path);
    }
    return CKPTD_OK;
}

ckptd_code client_read_reply(client *self, uint64_t timeout_ms, cJSON **reply, ckptd_error *error)
{
    const char *path = self->place.socket.sun_path;
    TRY(client_read_line(self, timeout_ms, reply, error));
    if (*reply == NULL) {
        return error_set(error, CKPTD_ERR_DAEMON, "the daemon on %s hung up without an answer",
                         path);
    }
    if (message_read_error(*reply, error) == CKPTD_OK) {
        return CKPTD_OK;
    }
    cJSON_Delete(*reply);
    *reply = NULL;
    if (error->code == CKPTD_ERR_NOT_FOUND) {
        error->code = CKPTD_ERR_DAEMON; /* to callers, the other means that no daemon runs */
    }
    return error_prefix(error, "the daemon on %s refused", path);
}

void client_close(client *self)
{
    forkguard_close(&self->fd);
    inbox_clear(&self->input);
}

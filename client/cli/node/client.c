#include "client/cli/node/client.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "proto/message.h"

int client_connect(const address *place)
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

static ckptd_code reach(const address *place, int *fd, ckptd_error *error)
{
    const ckptd_code code = address_peek(place, fd, error);
    if (code == CKPTD_ERR_NOT_FOUND && place->is_service && client_connect(place) == ECONNREFUSED) {
        return error_set(error, CKPTD_ERR_DAEMON,
                         "nothing listens on the service's socket %s; " CLIENT_START_SERVICE,
                         place->socket.sun_path);
    }
    return code;
}

ckptd_code client_begin(dialogue *self, const address *place, const char *request,
                        ckptd_error *error)
{
    *self = (dialogue){.place = *place,
                       .fd = -1,
                       .input.max_line_bytes = MESSAGE_MAX_REPLY_BYTES,
                       .owner = (uid_t)-1};
    TRY(reach(place, &self->fd, error));
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(self->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
        return error_errno(error, errno, "asking who listens on %s", place->socket.sun_path);
    }
    self->owner = peer.uid;
    /* If this fails, the daemon's reason may still be there to read. */
    channel_send(self->fd, request, strlen(request), NULL, 0);
    return CKPTD_OK;
}

ckptd_code client_timed_out(const address *place, uint64_t timeout_ms, ckptd_error *error)
{
    return error_set(error, CKPTD_ERR_TIMEOUT, "the daemon on %s did not answer within %g s",
                     place->socket.sun_path, (double)timeout_ms / 1000);
}

ckptd_code client_next(dialogue *self, uint64_t timeout_ms, cJSON **message, ckptd_error *error)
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

ckptd_code client_reply(dialogue *self, uint64_t timeout_ms, cJSON **reply, ckptd_error *error)
{
    const char *path = self->place.socket.sun_path;
    TRY(client_next(self, timeout_ms, reply, error));
    if (*reply == NULL) {
        return error_set(error, CKPTD_ERR_DAEMON, "the daemon on %s hung up without an answer",
                         path);
    }
    if (message_read_error(*reply, error) == CKPTD_OK) {
        return CKPTD_OK;
    }
    cJSON_Delete(*reply);
    *reply = NULL;
    error->code = error->code == CKPTD_ERR_NOT_FOUND ? CKPTD_ERR_DAEMON : error->code;
    return error_prefix(error, "the daemon on %s refused", path);
}

void client_end(dialogue *self)
{
    forkguard_close(&self->fd);
    inbox_clear(&self->input);
}

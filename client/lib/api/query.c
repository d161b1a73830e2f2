/* ckptd_query: one request, as the caller wrote it, and one reply. */
#include <limits.h>
#include <poll.h>
#include <string.h>

#include "client/lib/base/abi.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "proto/address.h"
#include "proto/channel.h"
#include "proto/message.h"

typedef struct exchange {
    address place;
    int fd;
    buffer request;
    inbox input;
    uint64_t timeout_ms;
} exchange;

static ckptd_code await_line(exchange *self, const char **line, size_t *length, ckptd_error *error)
{
    const char *path = self->place.socket.sun_path;
    const uint64_t began_ms = clock_ms();
    while (!inbox_next_line(&self->input, line, length)) {
        const uint64_t waited_ms = clock_ms() - began_ms;
        if (self->input.ended) {
            return error_set(error, CKPTD_ERR_DAEMON, "the daemon on %s hung up without an answer",
                             path);
        }
        if (waited_ms >= self->timeout_ms) {
            return error_set(error, CKPTD_ERR_TIMEOUT,
                             "the daemon on %s did not answer within %g s", path,
                             (double)self->timeout_ms / 1000);
        }
        buffer *request = &self->request;
        struct pollfd watched = {self->fd, (short)(POLLIN | (request->size > 0 ? POLLOUT : 0)), 0};
        poll(&watched, 1, (int)size_min(self->timeout_ms - waited_ms, INT_MAX));
        if (request->size > 0) {
            /* If the send fails, the daemon's reason may still be there to read. */
            const ssize_t sent = channel_send(self->fd, request->data, request->size, NULL, 0);
            buffer_consume(request, sent < 0 ? request->size : (size_t)sent);
        }
        bool idle = false;
        TRY(inbox_receive(&self->input, self->fd, &idle, error));
    }
    return CKPTD_OK;
}

static ckptd_code send_and_receive(exchange *self, char **reply, ckptd_error *error)
{
    if (self->request.failed) {
        return error_no_memory(error);
    }
    if (address_peek(&self->place, &self->fd, error) != CKPTD_OK) {
        error->code = error->code == CKPTD_ERR_DENIED ? CKPTD_ERR_DENIED : CKPTD_ERR_DAEMON;
        return error_code(error);
    }
    const char *line = NULL;
    size_t length = 0;
    TRY(await_line(self, &line, &length, error));
    cJSON *parsed = NULL;
    if (json_parse(line, length, CKPTD_ERR_PROTOCOL, &parsed, error) != CKPTD_OK) {
        return error_prefix(error, "the reply on %s", self->place.socket.sun_path);
    }
    const ckptd_code code = message_read_error(parsed, error);
    cJSON_Delete(parsed);
    TRY(code);
    *reply = strndup(line, length);
    return *reply == NULL ? error_no_memory(error) : CKPTD_OK;
}

ckptd_code ckptd_query(const char *socket_path, const char *request, uint64_t timeout_ms,
                       char **reply, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    if (reply == NULL || request == NULL || request[strspn(request, " \t\r\n")] == '\0') {
        return error_set(error, CKPTD_ERR_INVALID,
                         "a request and a place for the reply are needed");
    }
    *reply = NULL;
    exchange self = {.fd = -1,
                     .input.max_line_bytes = MESSAGE_MAX_REPLY_BYTES,
                     .timeout_ms = timeout_ms != 0 ? timeout_ms : MESSAGE_USUAL_TIMEOUT_MS};
    TRY(address_resolve(socket_path, &self.place, error));
    buffer_append_text(&self.request, request);
    for (size_t i = 0; i < self.request.size; i++) {
        if (self.request.data[i] == '\n') {
            self.request.data[i] = ' ';
        }
    }
    buffer_append_text(&self.request, "\n");
    const ckptd_code code = send_and_receive(&self, reply, error);
    forkguard_close(&self.fd);
    inbox_clear(&self.input);
    buffer_free(&self.request);
    return code;
}

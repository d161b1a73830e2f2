/* Requests to a daemon that is already running, and the lines that it sends back. */
#ifndef CKPTD_CLI_NODE_CLIENT_H
#define CKPTD_CLI_NODE_CLIENT_H

#include "common/util/json.h"
#include "proto/address.h"
#include "proto/channel.h"
#include "proto/requests.h"

#define CLIENT_NO_LIMIT UINT64_MAX
#define CLIENT_DEFAULT_TIMEOUT_MS 5000
#define CLIENT_START_SERVICE                                                                   \
    "start its socket unit: `systemctl start ckptd@$USER.socket`, or `systemctl --user start " \
    "ckptd.socket`"

typedef struct client {
    address place;
    int fd;
    inbox input;
    uid_t owner; /* the kernel's word, not the daemon's */
} client;

/* The errno of connecting with a datagram socket, which the owner of a stream socket does not
 * notice: EPROTOTYPE if it is open, and ECONNREFUSED for a file that was left behind. */
int client_probe_socket(const address *place);

/* If no daemon runs, the result is CKPTD_ERR_NOT_FOUND. Call client_close whatever the result. */
ckptd_code client_open(client *self, const address *place, ckptd_error *error);

/* A failure shows in the next read, where the daemon's reason for hanging up may still wait. */
void client_send(const client *self, const request_message *request);

/* The next line, to be deleted by the caller; NULL if the daemon has hung up. */
ckptd_code client_read_line(client *self, uint64_t timeout_ms, cJSON **message, ckptd_error *error);

/* The same for the reply: a hang-up and a refusal are errors. */
ckptd_code client_read_reply(client *self, uint64_t timeout_ms, cJSON **reply, ckptd_error *error);

void client_close(client *self);

/* ckptd_query for a status without history. The caller deletes *status. `socket_path` may be NULL.
 */
ckptd_code client_query_status(const char *socket_path, uint64_t timeout_ms, cJSON **status,
                               ckptd_error *error);

ckptd_code client_timed_out(const address *place, uint64_t timeout_ms, ckptd_error *error);

#endif

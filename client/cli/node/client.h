/* One request to a daemon that is already running, and the lines that it sends back. */
#ifndef CKPTD_CLI_NODE_CLIENT_H
#define CKPTD_CLI_NODE_CLIENT_H

#include "common/util/json.h"
#include "proto/address.h"
#include "proto/channel.h"

#define CLIENT_NO_LIMIT UINT64_MAX
#define CLIENT_USUAL_TIMEOUT_MS 5000
#define CLIENT_START_SERVICE                                                                   \
    "start its socket unit: `systemctl start ckptd@$USER.socket`, or `systemctl --user start " \
    "ckptd.socket`"

typedef struct dialogue {
    address place;
    int fd;
    inbox input;
    uid_t owner; /* the kernel's word, not the daemon's */
} dialogue;

/* The errno of connecting with a datagram socket, which the owner of a stream socket does not
 * notice: EPROTOTYPE if it is open, and ECONNREFUSED for a file that was left behind. */
int client_connect(const address *place);

/* `request` is a short line. If no daemon runs, the result is CKPTD_ERR_NOT_FOUND. Call
 * client_end whatever the result. */
ckptd_code client_begin(dialogue *self, const address *place, const char *request,
                        ckptd_error *error);

/* The next line, to be deleted by the caller; NULL if the daemon has hung up. */
ckptd_code client_next(dialogue *self, uint64_t timeout_ms, cJSON **message, ckptd_error *error);

/* The same for the reply: a hang-up and a refusal are errors. */
ckptd_code client_reply(dialogue *self, uint64_t timeout_ms, cJSON **reply, ckptd_error *error);

void client_end(dialogue *self);

ckptd_code client_timed_out(const address *place, uint64_t timeout_ms, ckptd_error *error);

#endif

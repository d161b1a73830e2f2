/* Puts one request to a daemon, or to all of the node's at once, so that none delays another. */
#ifndef CKPTD_CLI_NODE_DISCOVERY_H
#define CKPTD_CLI_NODE_DISCOVERY_H

#include "client/cli/args/command.h"
#include "client/cli/node/client.h"
#include "common/util/text.h"

/* What is known of one socket. With no reply and no error, it has not answered yet. */
typedef struct daemon_answer {
    address place;
    short_text user;   /* who runs the daemon, or "" */
    uid_t uid;         /* likewise, as the kernel says */
    cJSON *reply;      /* or NULL */
    ckptd_error error; /* CKPTD_ERR_NOT_FOUND if no daemon runs */
    uint64_t time_ms;  /* when either came */
    bool is_listed;
    struct query *query; /* the request under way */
} daemon_answer;

typedef struct discovery {
    bool all;
    address place; /* unless `all` */
    request_message request;
    uint64_t timeout_ms;
    ARRAY(daemon_answer) answers; /* in the order of their paths */
} discovery;

/* Follows --socket, --all and --timeout. Says what is wrong with them, if anything. */
exit_status discovery_open(discovery *self, const arguments *args, request_message request);

/* Looks for sockets, and asks each that is not being asked. Earlier answers stay meanwhile. */
void discovery_ask(discovery *self);

/* Takes in answers until all have come or the time is up. Returns whether all have. */
bool discovery_collect(discovery *self, uint64_t timeout_ms);

/* Asks, and leaves every answer with a reply or an error. */
void discovery_complete(discovery *self);

void discovery_close(discovery *self);

/* Reports that a daemon could not be asked, as output_failure does. */
exit_status discovery_failure(const arguments *args, const ckptd_error *error);

#endif

/* Puts one request to a daemon, or to all of the node's at once, so that none delays another. */
#ifndef CKPTD_CLI_NODE_DISCOVERY_H
#define CKPTD_CLI_NODE_DISCOVERY_H

#include "client/cli/command.h"
#include "client/cli/node/client.h"
#include "common/util/text.h"

/* What is known of one socket. With no reply and no error, it has not answered yet. */
typedef struct answer {
    address place;
    short_text user;   /* who runs the daemon, or "" */
    cJSON *reply;      /* or NULL */
    ckptd_error error; /* CKPTD_ERR_NOT_FOUND if no daemon runs */
    uint64_t time_ms;  /* when either came */
    bool is_listed;
    struct probe *probe; /* the request under way */
} answer;

typedef struct survey {
    bool all;
    address place; /* unless `all` */
    const char *request;
    uint64_t timeout_ms;
    ARRAY(answer) answers; /* in the order of their paths */
} survey;

/* Follows --socket, --all and --timeout. Says what is wrong with them, if anything. */
exit_status discovery_open(survey *self, const arguments *given, const char *request);

/* Looks for sockets, and asks each that is not being asked. Earlier answers stay meanwhile. */
void discovery_ask(survey *self);

/* Takes in answers until all have come or the time is up. Returns whether all have. */
bool discovery_collect(survey *self, uint64_t patience_ms);

/* Asks, and leaves every answer with a reply or an error. */
void discovery_complete(survey *self);

void discovery_close(survey *self);

/* Reports that a daemon could not be asked, as output_failure does. */
exit_status discovery_failure(const arguments *given, const ckptd_error *error);

#endif

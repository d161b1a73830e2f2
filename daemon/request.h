/* Answers a client's requests: one reply to each, in order. */
#ifndef CKPTD_DAEMON_REQUEST_H
#define CKPTD_DAEMON_REQUEST_H

#include "daemon/connection.h"

void request_handle(connection *client, const char *line, size_t length);

/* Sends a failure that belongs to no request. */
void request_refuse(connection *client, const ckptd_error *error);

#endif

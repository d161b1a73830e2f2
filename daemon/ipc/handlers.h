/* Answers a client's requests: one reply to each, in order. */
#ifndef CKPTD_DAEMON_IPC_HANDLERS_H
#define CKPTD_DAEMON_IPC_HANDLERS_H

#include "daemon/ipc/connection.h"

void handlers_dispatch(connection *client, const char *line, size_t length);

/* Sends a failure that belongs to no request. */
void handlers_refuse(connection *client, const ckptd_error *error);

#endif

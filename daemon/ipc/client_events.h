/* Observes the sessions, and tells each trainer what becomes of its saves. */
#ifndef CKPTD_DAEMON_IPC_CLIENT_EVENTS_H
#define CKPTD_DAEMON_IPC_CLIENT_EVENTS_H

#include "daemon/session/session.h"

struct client_list;

/* The end of a session closes its trainer's connection. */
void client_events_observe(const struct client_list *clients, const session_event *event);

/* Tells each trainer whose job has got on since the last call. */
void client_events_tick(const struct client_list *clients);

#endif

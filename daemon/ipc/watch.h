/* The stream of events that {"op":"watch"} asks for. */
#ifndef CKPTD_DAEMON_IPC_WATCH_H
#define CKPTD_DAEMON_IPC_WATCH_H

#include "daemon/session/session.h"

void watch_subscribe(connection *client);

/* The connection is closing. */
void watch_leave(connection *client);

/* Begins an event of a run, or of the daemon if `about` is NULL. If nobody watches that run, adding
 * fields to it does nothing. */
json_out watch_event(const char *name, const run *about);

/* Sends the event to every watcher, and deletes it. It closes no connection on the spot. */
void watch_publish(server *owner, json_out *event);

#endif

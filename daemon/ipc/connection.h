/* One client's socket. A client that stalls, floods or sends nonsense harms only itself. */
#ifndef CKPTD_DAEMON_IPC_CONNECTION_H
#define CKPTD_DAEMON_IPC_CONNECTION_H

#include "common/util/json.h"
#include "daemon/server.h"
#include "proto/channel.h"

typedef struct connection {
    TAILQ_ENTRY(connection) link;
    server *owner;
    uv_poll_t watcher;
    int fd;
    pid_t pid;
    bool is_owner;   /* it is of the daemon's own user */
    bool is_monitor; /* it has no run, and a stopping daemon does not wait for it */
    bool is_watcher;
    bool had_its_turn; /* another user gets one request answered in each turn of the loop */
    struct drain *awaited_drain; /* until that is answered, no other request is */
    inbox input;
    buffer output;
    bool deaf;       /* it cannot be written to, though what it sent is still read */
    struct run *run; /* that it has opened */
} connection;

/* Takes ownership of `fd`. */
void connection_open(server *owner, int fd);

/* The same for one that is a monitor from the start. */
void connection_open_monitor(server *owner, int fd);

/* Queues the message, and deletes it. This never closes the connection on the spot. */
void connection_send(connection *self, json_out *message);

/* The same for a line that stays the caller's. */
void connection_send_line(connection *self, const buffer *line);

/* The same for a reply, with a copy of `fd` if the socket has room now. The output must be empty.
 */
void connection_send_fd(connection *self, json_out *message, int fd);

/* Has the loop attend to it soon, as when its drain has been answered. */
void connection_resume(connection *self);

/* Handles now what it has sent so far. That may close it. */
void connection_catch_up(connection *self);

/* Drops what is unsent and unread, and has the loop close it soon. */
void connection_cut(connection *self);

/* Takes no input beyond what has already been sent, unless it is a monitor. */
void connection_end_input(connection *self);

/* Takes no more input at all, closes the descriptors that came with it, and ends its watch. */
void connection_drop_input(connection *self);

/* If it is paused because it reads no replies, drops those, so that the rest of its input is seen.
 */
void connection_stop_waiting(connection *self);

/* Its run, if it has one, finishes without it. */
void connection_close(connection *self);

#endif

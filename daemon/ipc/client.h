/* A process at the other end of a connection: who it is, and what it has come for. A trainer's
 * client points to its session; the session does not know of it. */
#ifndef CKPTD_DAEMON_IPC_CLIENT_H
#define CKPTD_DAEMON_IPC_CLIENT_H

#include "daemon/ipc/connection.h"
#include "daemon/session/session.h"
#include "proto/events.h"
#include "proto/replies.h"

typedef enum client_role {
    CLIENT_NEW,     /* it has not shown yet; a stopping daemon waits for it, as for a trainer */
    CLIENT_MONITOR, /* it has no run, and a stopping daemon does not wait for it */
    CLIENT_WATCHER, /* a monitor that gets the events of all runs */
    CLIENT_TRAINER  /* it has opened a run */
} client_role;

typedef struct client_identity {
    pid_t pid;
    bool is_owner; /* it is of the daemon's own user; any other may only monitor */
} client_identity;

typedef struct client {
    TAILQ_ENTRY(client) link;
    struct client_list *list;
    connection conn;
    client_identity peer;
    client_role role;
    bool awaits_reply;          /* to a drain; until then no other request is answered */
    session *opened;            /* a trainer's, and else NULL */
    uint64_t reported_activity; /* the job_activity of its last progress event */
} client;

typedef struct client_callbacks {
    void (*on_request)(void *context, client *from, const char *line, size_t length);
    /* Its connection is closing, and can still be sent to. */
    void (*on_leave)(void *context, client *leaving);
    void *context;
} client_callbacks;

typedef struct client_list {
    uv_loop_t *loop;
    client_callbacks callbacks;
    TAILQ_HEAD(, client) all; /* oldest first */
    size_t count;
} client_list;

void client_list_init(client_list *self, uv_loop_t *loop, const client_callbacks *callbacks);

/* The trainer of that session, or NULL if it has gone. */
client *client_list_find_trainer(const client_list *self, const session *opened);

bool client_list_has_only_monitors(const client_list *self);

void client_list_close_all(client_list *self);

/* Adds a client for a socket, of which it takes ownership. NULL, with that closed, if memory ran
 * out. A client is freed by the loop after its connection has closed. */
client *client_create(client_list *list, int fd, client_identity peer);

void client_set_role(client *self, client_role to);

/* Makes it the session's trainer. A connection that the trainer had before is closed. */
void client_attach(client *self, session *opened);

/* Closes a trainer's connection without telling its session, which has ended or has another. */
void client_dismiss(client *self);

void client_send_reply(client *self, const reply_message *reply);
void client_send_event(client *self, const event_message *event);

/* Sends a failure that belongs to no request, and closes the connection. */
void client_refuse(client *self, const ckptd_error *error);

static inline bool client_is_monitor(const client *self)
{
    return self->role == CLIENT_MONITOR || self->role == CLIENT_WATCHER;
}

#endif

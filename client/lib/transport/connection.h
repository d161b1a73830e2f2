/* The connection to the daemon. It carries lines and descriptors, and knows nothing of saves. Its
 * thread connects whenever the owner has something to send, so a lost daemon is replaced.
 *
 *     DOWN -> CONNECTING -> OPENING -------> OPEN
 *      ^        ^    |         |               |
 *      |        |    v         v               v
 *      +------ BACKOFF    UNANSWERED ---> HALF_CLOSED
 *
 * The four states on the right have a socket, and return to DOWN when the daemon hangs up. All but
 * init, start and stop need the lock. */
#ifndef CKPTD_LIB_TRANSPORT_CONNECTION_H
#define CKPTD_LIB_TRANSPORT_CONNECTION_H

#include "client/lib/base/library_thread.h"
#include "client/lib/base/sync.h"
#include "client/lib/transport/launcher.h"
#include "proto/channel.h"

typedef enum connection_state {
    CONNECTION_DOWN,
    CONNECTION_BACKOFF,    /* an attempt failed, and the next must wait */
    CONNECTION_CONNECTING, /* without the lock, and perhaps starting a daemon */
    CONNECTION_OPENING,    /* the daemon has not accepted this job yet */
    CONNECTION_OPEN,
    /* In these two no more can be sent, though the daemon may have more to say. */
    CONNECTION_UNANSWERED, /* came from OPENING */
    CONNECTION_HALF_CLOSED
} connection_state;

/* What the caller's thread wants of it. */
typedef enum connection_goal {
    CONNECTION_ON_DEMAND, /* connect when there is something to send */
    CONNECTION_GREET,     /* connect in any case, until a daemon accepts or it gives up */
    CONNECTION_LEAVE      /* send the rest, half-close, and never connect again */
} connection_goal;

/* How a daemon with lower resource limits than this process's turned it away. */
typedef enum limit_refusal {
    LIMIT_REFUSAL_NONE,
    LIMIT_REFUSAL_STAYING,
    LIMIT_REFUSAL_DRAINING /* it makes way for one that this job starts */
} limit_refusal;

/* What is left to send of one message. */
typedef struct outgoing {
    buffer bytes;
    int fds[3]; /* borrowed until they are sent, or the connection is lost */
    size_t fd_count;
} outgoing;

/* The owner's side. All are called on the connection's thread, with the lock held. */
typedef struct connection_callbacks {
    /* Before each turn of the thread. Returns whether anything needs a daemon. */
    bool (*review)(void *context);
    /* Puts the next message, if there is one, in the empty `message`. */
    void (*compose)(void *context, outgoing *message);
    /* The socket has taken all of that message. */
    void (*sent)(void *context);
    /* A failure ends the connection, and counts as a failed attempt. */
    ckptd_code (*received)(void *context, const char *line, size_t length, ckptd_error *error);
    /* The connection is ending, and all that was sent on it is void. It still has its old state. */
    void (*lost)(void *context);
    /* No daemon can be had, for now. It tries again if `review` still asks for one. */
    void (*gave_up)(void *context, const ckptd_error *cause);
} connection_callbacks;

/* What lasts for one socket. */
typedef struct connection_peer {
    int fd; /* owned; -1 while there is none */
    inbox input;
    outgoing output;
    int64_t pid; /* 0 until it has accepted */
    bool is_self_started;
    limit_refusal limited;
} connection_peer;

typedef struct connection {
    handle_sync *sync;
    const connection_callbacks *callbacks;
    void *context;
    library_thread thread;
    int wake_fd;
    launcher launcher;

    connection_state state;
    connection_goal goal;
    connection_peer peer;

    /* Of all attempts so far. */
    uint64_t accepted;
    uint64_t failures;
    unsigned failures_in_a_row;
    unsigned limited_in_a_row;
    uint64_t retry_at_ms; /* in BACKOFF */
    ckptd_error problem;  /* of the last attempt, if it failed */
} connection;

/* Whatever follows, connection_stop must too. */
void connection_init(connection *self, handle_sync *sync, const connection_callbacks *callbacks,
                     void *context);

/* Notes where the daemon is, as launcher_init does. It must come before the start. */
ckptd_code connection_locate(connection *self, const char *socket_path, const char *daemon_path,
                             ckptd_error *error);
ckptd_code connection_start(connection *self, ckptd_error *error);

/* Once the handle is stopping: ends the thread, and closes all. Waking it stays harmless. */
void connection_stop(connection *self);

/* There may be something new to send. It cuts a back-off short. */
void connection_wake(connection *self);

/* ---- For the caller's thread ---- */

/* Fails if this handle has never had a daemon and cannot get one now. It does not need the daemon
 * to answer, but gives it up to patience_ms to refuse. */
ckptd_code connection_ensure(connection *self, uint64_t patience_ms, ckptd_error *error);

/* Lets the daemon tidy up and hang up, waiting a bounded time. */
void connection_leave(connection *self, const ckptd_hooks *hooks);

/* ---- For the callbacks ---- */

/* The daemon's answer to the first message. After a refusal, `received` must fail. */
void connection_note_accepted(connection *self, int64_t pid, bool is_self_started);
void connection_note_limited(connection *self, bool is_draining);

/* The oldest descriptor that has arrived, which the caller then owns; or -1. */
int connection_take_fd(connection *self);

/* ---- Questions ---- */

/* Whether there is a daemon, and it has accepted this job. */
bool connection_is_accepted(const connection *self);
bool connection_is_half_closed(const connection *self);

/* Whether it would start another daemon in place of one with lower limits than this process's. */
bool connection_minds_limits(const connection *self);

const char *connection_socket_path(const connection *self);

/* Appends where the daemon's log is, if that is known. */
void connection_point_to_log(const connection *self, ckptd_error *error);

/* Appends what is known of the daemon to an error. */
void connection_explain(const connection *self, ckptd_error *error);

#endif

/* One accepted socket: lines and descriptors in, lines out. It knows nothing of what they mean.
 * Nothing here blocks, so a peer that stalls, floods or sends nonsense harms only itself. */
#ifndef CKPTD_DAEMON_IPC_CONNECTION_H
#define CKPTD_DAEMON_IPC_CONNECTION_H

#include <uv.h>

#include "common/util/size.h"
#include "proto/channel.h"

/* With this much unsent, a peer's lines wait until it has read its replies. */
#define CONNECTION_PAUSE_BYTES (64 * KIB)

typedef struct connection connection;

/* The two directions end separately. */
typedef enum connection_state {
    CONNECTION_OPEN,
    CONNECTION_READ_CLOSED,  /* the peer's last line has been handled */
    CONNECTION_WRITE_CLOSED, /* output is dropped, but what the peer sent is still read */
    CONNECTION_BOTH_CLOSED,
    CONNECTION_CLOSED /* and so is the descriptor */
} connection_state;

/* What the owner still has to send. Without anything, the end of the input closes a connection. */
typedef enum connection_hold {
    CONNECTION_HOLD_NONE,
    CONNECTION_HOLD_UNTIL_CLOSED, /* it stays open until the owner closes it, or the socket fails */
    CONNECTION_HOLD_FOR_EVENTS,   /* it stays open for as long as the peer listens */
    CONNECTION_HOLD_FOR_REPLY     /* the same, and no further line is handled meanwhile */
} connection_hold;

typedef struct connection_callbacks {
    connection_hold (*hold)(const connection *self);
    /* The line is valid until the call returns, or the input is dropped. */
    void (*on_line)(connection *self, const char *line, size_t length);
    void (*on_input_end)(connection *self);
    /* The stream cannot go on, so the connection closes after this call. */
    void (*on_bad_input)(connection *self, const ckptd_error *error);
    /* The last chance to send. */
    void (*on_close)(connection *self);
    /* From the loop, after on_close: the struct may be freed. */
    void (*on_release)(connection *self);
} connection_callbacks;

struct connection {
    connection_state state;
    const connection_callbacks *callbacks;
    int fd;
    uv_poll_t poll;
    inbox input;
    buffer output;
    bool trusted;
    bool had_its_turn; /* an untrusted peer gets one line handled in each turn of the loop */
};

/* Takes ownership of `fd`, also on failure, after which no callback is called. Descriptors that an
 * untrusted peer sends are dropped. */
bool connection_open(connection *self, uv_loop_t *loop, int fd, bool trusted,
                     const connection_callbacks *callbacks);

/* Sends a line or queues it. If it has `failed` set, the output ends instead, so that it never has
 * a gap. This never closes the connection on the spot. */
void connection_send(connection *self, const buffer *line);

/* The same, with a copy of `fd` if the socket has room now. Nothing may be queued. */
void connection_send_with_fd(connection *self, const buffer *line, int fd);

/* Has the loop attend to it soon. Call it when the hold changes outside on_line. */
void connection_resume(connection *self);

/* Handles now what the peer has sent so far. That may close it. */
void connection_catch_up(connection *self);

/* Drops what is unsent, takes no further input, and has the loop close it soon. */
void connection_abort(connection *self);

/* Takes no input beyond what has already been sent. */
void connection_end_input(connection *self);

/* Takes no more input at all, and closes the descriptors that came with it. */
void connection_drop_input(connection *self);

/* If it is paused because the peer reads nothing, drops the output, so that the rest of the input
 * is seen. */
void connection_unblock(connection *self);

/* It may be called from on_line, and more than once. */
void connection_close(connection *self);

static inline size_t connection_unsent_bytes(const connection *self)
{
    return self->output.size;
}

#endif

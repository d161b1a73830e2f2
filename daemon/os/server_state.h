/* The life of the daemon as a whole. core.c moves it on; every other module only reads it. */
#ifndef CKPTD_DAEMON_OS_SERVER_STATE_H
#define CKPTD_DAEMON_OS_SERVER_STATE_H

#include <stdbool.h>

typedef enum server_state {
    SERVER_SERVING,
    SERVER_DRAINING, /* it finishes the saves that it has, and takes no new ones */
    SERVER_STOPPED   /* no session or connection is left */
} server_state;

static inline bool server_is_stopping(server_state state)
{
    return state != SERVER_SERVING;
}

#endif

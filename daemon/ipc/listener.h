/* Owning a socket path: one daemon at a time, and no clean-up needed after a dead one. */
#ifndef CKPTD_DAEMON_IPC_LISTENER_H
#define CKPTD_DAEMON_IPC_LISTENER_H

#include "proto/address.h"

typedef struct listener {
    address place;
    int fd;
    int lock_fd;
    int monitor_fd; /* beside systemd's socket, else -1 */
    bool activated;
    bool admits_others; /* other users may connect */
} listener;

/* Takes systemd's socket if one was passed, and else makes one: CKPTD_ERR_LOCKED if another daemon
 * has the path. An empty path is for the default. On failure there is nothing to close. */
ckptd_code listener_open(const char *path, bool admits_others, listener *opened,
                         ckptd_error *error);

/* Whether the socket that it made has been removed. */
bool listener_has_lost_path(const listener *opened);

/* Makes the socket again, under the same descriptor, which must not be polled meanwhile. It fails
 * if the folder is gone too, or a successor has the path. */
ckptd_code listener_renew(listener *opened, ckptd_error *error);

/* Gives the path up to a successor. Connections made before this can still be accepted. Monitors
 * of a service are let in until it is closed. */
void listener_retire(listener *opened);

void listener_close(listener *opened);

#endif

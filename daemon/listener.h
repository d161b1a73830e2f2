/* Owning a socket path: one daemon at a time, and no clean-up needed after a dead one. */
#ifndef CKPTD_DAEMON_LISTENER_H
#define CKPTD_DAEMON_LISTENER_H

#include "proto/wire/address.h"

typedef struct listener {
    address place;
    int fd;
    int lock_fd;
} listener;

/* CKPTD_ERR_LOCKED if another daemon has the path. On failure there is nothing to close. */
ckptd_code listener_open(const char *path, listener *opened, ckptd_error *error);

/* Gives the path up to a successor. Connections made before this can still be accepted. */
void listener_retire(listener *opened);

void listener_close(listener *opened);

#endif

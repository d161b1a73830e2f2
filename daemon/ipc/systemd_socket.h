/* A listening socket that systemd passed, as sd_listen_fds(3) describes. It stays systemd's, so it
 * is never unlinked or shut down. */
#ifndef CKPTD_DAEMON_IPC_SYSTEMD_SOCKET_H
#define CKPTD_DAEMON_IPC_SYSTEMD_SOCKET_H

#include "proto/address.h"

/* Gives the socket, non-blocking, and its address; or -1 if this process was passed none. */
ckptd_code systemd_socket_take(int *fd, address *place, ckptd_error *error);

/* For a daemon that cannot start. Its clients are connected already, and would wait for their whole
 * timeout without learning why. So this tells those that come within a second the cause. */
void systemd_socket_refuse(const ckptd_error *cause);

#endif

/* Who may connect, and who gives way at the limits. */
#ifndef CKPTD_DAEMON_IPC_ADMISSION_H
#define CKPTD_DAEMON_IPC_ADMISSION_H

#include "daemon/ipc/connection.h"

/* Learns who is at the other end of a new connection, and fails for a stranger. */
ckptd_code admission_identify(connection *self, ckptd_error *error);

/* The connection that must be refused for the sake of this new one, perhaps itself; or NULL. */
connection *admission_find_excess(connection *self, ckptd_error *error);

#endif

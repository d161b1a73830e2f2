/* Who may connect, and who gives way at the limits. */
#ifndef CKPTD_DAEMON_IPC_ADMISSION_H
#define CKPTD_DAEMON_IPC_ADMISSION_H

#include "daemon/ipc/client.h"

typedef struct admission_policy {
    size_t max_connections;
    bool has_monitor_group; /* whose members may monitor, as root may */
    gid_t monitor_gid;
} admission_policy;

typedef struct admission {
    admission_policy policy;
    uint64_t quiet_until_ms; /* anyone may be able to connect, so refusals get a line a minute */
} admission;

/* Takes ownership of an accepted socket. It becomes a client, perhaps in the place of an older one,
 * or is refused. With `as_monitor` it is a monitor from the start. */
void admission_accept(admission *self, client_list *clients, int fd, bool as_monitor);

#endif

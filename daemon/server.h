/* Runs a core as a process: accepts its connections, drives its timer, turns signals into a drain,
 * and keeps systemd informed. */
#ifndef CKPTD_DAEMON_SERVER_H
#define CKPTD_DAEMON_SERVER_H

#include "daemon/config.h"
#include "daemon/ipc/listener.h"

/* Serves until it has drained, after a signal or for want of work. */
ckptd_code server_run(const daemon_config *config, listener *sockets, ckptd_error *error);

#endif

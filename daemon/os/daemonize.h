/* Leaving the trainer that started the daemon behind. */
#ifndef CKPTD_DAEMON_OS_DAEMONIZE_H
#define CKPTD_DAEMON_OS_DAEMONIZE_H

#include "common/util/error.h"

/* Closes every inherited descriptor but the standard three. Call it before opening any. */
void daemonize_close_inherited(void);

/* Forks, and has the parent exit with status 0. The child returns in a session of its own, with its
 * output going to the file at `log_path`. Call it before starting any thread. */
ckptd_code daemonize_from_parent(const char *log_path, ckptd_error *error);

#endif

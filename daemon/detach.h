/* Leaving the trainer that started the daemon behind. */
#ifndef CKPTD_DAEMON_DETACH_H
#define CKPTD_DAEMON_DETACH_H

#include "proto/base/error.h"

/* Closes every inherited descriptor but the standard three. Call it before opening any. */
void detach_close_inherited(void);

/* Forks, and has the parent exit with status 0. The child returns in a session of its own, with its
 * output going to the log beside `socket_path`. Call it before starting any thread. */
ckptd_code detach_from_parent(const char *socket_path, ckptd_error *error);

#endif

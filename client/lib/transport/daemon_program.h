/* The daemon's program: finding it, and running it. */
#ifndef CKPTD_LIB_TRANSPORT_DAEMON_PROGRAM_H
#define CKPTD_LIB_TRANSPORT_DAEMON_PROGRAM_H

#include <limits.h>
#include <stdbool.h>

#include "common/util/error.h"

/* `named`, which may be NULL; else $CKPTD_DAEMON; else a `ckptd` beside the library, beside this
 * program or on $PATH. False if there is none. */
bool daemon_program_find(const char *named, char found[PATH_MAX]);

/* Returns once the daemon has detached. That it listens is likely then, but another may have got
 * the socket first. The error has the first line that a failing daemon printed. */
ckptd_code daemon_program_start(const char *program, const char *socket_path,
                                char *const *environment, ckptd_error *error);

#endif

/* Finding the daemon, or starting one. */
#ifndef CKPTD_LIB_TRANSPORT_LAUNCHER_H
#define CKPTD_LIB_TRANSPORT_LAUNCHER_H

#include "common/util/buffer.h"
#include "proto/address.h"

/* All that it needs from the environment is copied when a run is opened: the connection's thread
 * must not read variables that the trainer may be changing. */
typedef struct launcher {
    address place;
    address_hint log;   /* of the service, or of a daemon that is started here */
    address own;        /* where it starts one, should a service that it found go away */
    uint64_t missed_ms; /* since when nothing has listened on the service's socket, or 0 */
    bool may_start;
    char *program;
    char **environment;
    arena memory;
} launcher;

/* Either path may be NULL. Whatever the result, launcher_free must follow. */
ckptd_code launcher_init(launcher *self, const char *socket_path, const char *daemon_path,
                         ckptd_error *error);

/* Connects, after starting a daemon if none listens. It takes a few seconds at most. */
ckptd_code launcher_connect(launcher *self, int *fd, ckptd_error *error);

/* For after launcher_connect failed with `error`, to which a failure here is added. Connects to the
 * job's own daemon, if it may start one and the service has been missed for that long. */
bool launcher_connect_own(const launcher *self, uint64_t patience_ms, int *fd, ckptd_error *error);

/* Turns to the job's own daemon for good. */
void launcher_leave_service(launcher *self);

/* Turns for good to a socket beside the present one, which only jobs with the same hard limits use.
 * False if its path would be too long. */
bool launcher_move_aside(launcher *self);

void launcher_free(launcher *self);

#endif

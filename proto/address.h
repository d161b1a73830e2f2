/* Where the daemon listens, and connecting to it. */
#ifndef CKPTD_PROTO_ADDRESS_H
#define CKPTD_PROTO_ADDRESS_H

#include <stdbool.h>
#include <sys/types.h>
#include <sys/un.h>

#include "common/util/error.h"

/* Beside the socket lie the lock that its daemon holds and, for a self-started one, its log. */
#define ADDRESS_LOCK_SUFFIX ".lock"
#define ADDRESS_LOG_SUFFIX ".log"

/* To connect to systemd's socket is to start its daemon. So that daemon also listens here, for as
 * long as it runs. */
#define ADDRESS_MONITOR_FOLDER_SUFFIX ".d"
#define ADDRESS_MONITOR_SUFFIX ADDRESS_MONITOR_FOLDER_SUFFIX "/monitor"

typedef struct address {
    struct sockaddr_un socket; /* an absolute path */
    bool is_service;           /* systemd's, so never ours to start */
    bool is_private;           /* in this user's default directory */
    bool is_named;             /* by the user, and not found in a usual place */
} address;

/* `path`, else $CKPTD_SOCKET, else the system service's socket or the user service's if one
 * exists, else the private one. */
ckptd_code address_resolve(const char *path, address *resolved, ckptd_error *error);

/* Where this job's own daemon listens, if no socket is named. */
address address_private(void);

/* Makes the socket's directory if it is missing. The private one must be this user's alone. */
ckptd_code address_make_directory(const address *place, ckptd_error *error);

/* Gives a non-blocking socket, to be closed with forkguard_close. If nothing listens, the result is
 * CKPTD_ERR_NOT_FOUND. With `for_saving`, or at the private address, a listener that is neither
 * this user's nor root's is refused before anything is sent. */
ckptd_code address_connect(const address *place, bool for_saving, int *fd, ckptd_error *error);

/* Connects as a monitor: like address_connect, but it never makes systemd start a daemon. A service
 * that is not running is CKPTD_ERR_NOT_FOUND. */
ckptd_code address_peek(const address *place, int *fd, ckptd_error *error);

/* False if the path would be too long. */
bool address_of_monitor(const address *place, address *monitor);

/* Calls `found` for each socket in the usual places of any user that the caller can see. Not all
 * need have a daemon. */
void address_each(void (*found)(const address *place, void *context), void *context);

typedef struct address_hint {
    char text[sizeof(struct sockaddr_un) + 32];
} address_hint;

/* The log's path, or the command that shows it; empty if there is no telling. */
address_hint address_log_hint(const address *place);

#endif

/* Where the daemon listens, and connecting to it. */
#ifndef CKPTD_WIRE_ADDRESS_H
#define CKPTD_WIRE_ADDRESS_H

#include <stdbool.h>
#include <sys/types.h>
#include <sys/un.h>

#include "proto/base/error.h"

/* Beside the socket lie the lock that its daemon holds and, for a self-started one, its log. */
#define ADDRESS_LOCK_SUFFIX ".lock"
#define ADDRESS_LOG_SUFFIX ".log"

typedef struct address {
    struct sockaddr_un socket; /* an absolute path */
    bool is_service;           /* systemd's, so never ours to start */
    bool is_private;           /* in this user's default directory */
} address;

/* `path`, else $CKPTD_SOCKET, else the service's socket if it exists, else the private one. */
ckptd_code address_resolve(const char *path, address *resolved, ckptd_error *error);

/* Makes the socket's directory if it is missing. The private one must be this user's alone. */
ckptd_code address_make_directory(const address *place, ckptd_error *error);

/* Gives a non-blocking socket, to be closed with forkguard_close. If nothing listens, the result is
 * CKPTD_ERR_NOT_FOUND. With `for_saving`, or at the private address, a listener that is neither
 * this user's nor root's is refused before anything is sent. */
ckptd_code address_connect(const address *place, bool for_saving, int *fd, ckptd_error *error);

#endif

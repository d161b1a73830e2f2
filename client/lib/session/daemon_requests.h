/* What the link says to the daemon, and says again to the next one. For the link's thread, with the
 * handle's mutex held. */
#ifndef CKPTD_LIB_SESSION_DAEMON_REQUESTS_H
#define CKPTD_LIB_SESSION_DAEMON_REQUESTS_H

#include "client/lib/session/handle.h"

/* Whether anything needs a daemon now. */
bool daemon_requests_has_business(const ckptd *handle);

/* Puts the next message, if there is one, in the conversation's empty output. */
void daemon_requests_compose(ckptd *handle);

/* Fails what can no longer be sent: cancelled removals, and windows whose tensors are gone. */
void daemon_requests_sweep(ckptd *handle);

/* Fails one that the daemon has refused or will never finish. */
void daemon_requests_fail(ckptd *handle, pending *save, const ckptd_error *cause);

/* Fails all that waits for a daemon. */
void daemon_requests_give_up(ckptd *handle, const ckptd_error *cause);

/* The connection is lost: what was sent on it must be sent again. */
void daemon_requests_rewind(ckptd *handle);

#endif

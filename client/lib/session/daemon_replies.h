/* What the link makes of the daemon's replies and events. For the link's thread, with the handle's
 * mutex held. */
#ifndef CKPTD_LIB_SESSION_DAEMON_REPLIES_H
#define CKPTD_LIB_SESSION_DAEMON_REPLIES_H

#include "client/lib/session/handle.h"

/* A failure ends the conversation. */
ckptd_code daemon_replies_take(ckptd *handle, const char *line, size_t length, ckptd_error *error);

#endif

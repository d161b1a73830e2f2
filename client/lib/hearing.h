/* What the link makes of the daemon's replies and events. For the link's thread, with the handle's
 * mutex held. */
#ifndef CKPTD_LIB_HEARING_H
#define CKPTD_LIB_HEARING_H

#include "client/lib/handle.h"

/* A failure ends the conversation. */
ckptd_code hearing_take(ckptd *handle, const char *line, size_t length, ckptd_error *error);

#endif

/* What the link says to the daemon, and what it makes of the answers. For the link's thread, with
 * the handle's mutex held. */
#ifndef CKPTD_LIB_DIALOGUE_H
#define CKPTD_LIB_DIALOGUE_H

#include "client/lib/handle.h"

/* Whether anything needs a daemon now. */
bool dialogue_has_business(const ckptd *handle);

/* Puts the next message, if there is one, in the conversation's empty output. */
void dialogue_compose(ckptd *handle);

/* A failure ends the conversation. */
ckptd_code dialogue_hear(ckptd *handle, const char *line, size_t length, ckptd_error *error);

/* Fails all that waits for a daemon. */
void dialogue_give_up(ckptd *handle, const ckptd_error *cause);

/* The connection is lost: what was sent on it must be sent again. */
void dialogue_rewind(ckptd *handle);

#endif

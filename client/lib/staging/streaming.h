/* Saving a state that is larger than its slot: the slot's data area is a ring, which the caller's
 * thread fills as fast as the daemon empties it. The ring cannot hold all of a tensor, so those
 * that are not row-major are put in that order here, and not by the daemon. */
#ifndef CKPTD_LIB_STAGING_STREAMING_H
#define CKPTD_LIB_STAGING_STREAMING_H

#include "client/lib/session/handle.h"
#include "client/lib/staging/layout.h"

/* With the mutex held: feeds a save that has been accepted, and returns its outcome, or with
 * several ranks returns once this rank's part is written. If the daemon is lost on the way, it
 * starts again with the next one. */
ckptd_code streaming_feed(ckptd *handle, plan *made, uint64_t sequence, ckptd_error *error);

#endif

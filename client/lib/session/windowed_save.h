/* Saving a state that is larger than its slot: the slot's data area is a ring, which the caller's
 * thread fills as fast as the daemon empties it. */
#ifndef CKPTD_LIB_SESSION_WINDOWED_SAVE_H
#define CKPTD_LIB_SESSION_WINDOWED_SAVE_H

#include "client/lib/session/handle.h"
#include "client/lib/staging/layout.h"

/* With the lock, held since the save was accepted: feeds it, and returns its outcome, or with
 * several ranks returns once this rank's part is written. */
ckptd_code windowed_save_feed(ckptd *handle, save_layout *layout, uint64_t sequence,
                              ckptd_error *error);

#endif

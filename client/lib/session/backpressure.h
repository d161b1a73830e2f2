/* Getting a slot for a save, and what happens when every slot is busy. */
#ifndef CKPTD_LIB_SESSION_BACKPRESSURE_H
#define CKPTD_LIB_SESSION_BACKPRESSURE_H

#include "client/lib/session/handle.h"

/* With the lock: gives a slot, pinned if a device is named, of which the caller is the one user.
 * One that is smaller than the state is for windows. *taken is NULL if the save is skipped. */
ckptd_code backpressure_take_slot(ckptd *handle, const slot_request *wanted, int device,
                                  bool may_skip, slot **taken, ckptd_error *error);

/* For what needs no slot of its own: waits until the daemon's queue has room for it. */
ckptd_code backpressure_await_room(ckptd *handle, ckptd_error *error);

#endif

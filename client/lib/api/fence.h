/* Ending the library's use of the caller's tensors. All of it needs the handle's mutex. */
#ifndef CKPTD_LIB_API_FENCE_H
#define CKPTD_LIB_API_FENCE_H

#include "client/lib/session/handle.h"

/* Fences the save with deferred tensors, if there is one. A thread that has borrowed the handle may
 * call it too. */
ckptd_code fence_deferred(ckptd *handle, const ckptd_hooks *hooks, ckptd_error *error);

/* Waits until the daemon has a save that is copied, or until no daemon proves to be there. */
ckptd_code fence_await_sent(ckptd *handle, uint64_t sequence, waiter *wait, ckptd_error *error);

#endif

/* The thread that waits for device copies, paces the deferred ones, and passes a save on to the
 * link once all have landed. Only it waits inside CUDA, so the caller's waits can always end. */
#ifndef CKPTD_LIB_STAGING_DEVICE_WAITER_H
#define CKPTD_LIB_STAGING_DEVICE_WAITER_H

#include "client/lib/session/handle.h"

/* Loads CUDA and starts the thread, unless that has been done. */
ckptd_code device_waiter_start(ckptd *handle, ckptd_error *error);

/* The rest needs the handle's mutex. */

/* If nothing holds a copying save back any more, gives it to the link, or settles its fault. */
void device_waiter_pass_on(ckptd *handle, pending *save);

/* Waits for copies into a busy slot, if there are any. `started` is the result of queueing them,
 * and its failure is in `error`. If the wait fails first, they are strays, and the slot stays busy
 * until they are done. */
ckptd_code device_waiter_await(ckptd *handle, ckptd_code started, cuda_batch *copies, slot *place,
                               waiter *wait, ckptd_error *error);

/* Waits in the same way for the work now queued on the streams of `list`. A copy into an unpinned
 * slot would wait for it inside CUDA, where neither the timeout nor an interrupt can end that. */
ckptd_code device_waiter_await_streams(ckptd *handle, const copy_list *list, slot *place,
                                       ckptd_error *error);

bool device_waiter_has_strays(const ckptd *handle);
ckptd_code device_waiter_await_strays(ckptd *handle, ckptd_error *error);

#endif

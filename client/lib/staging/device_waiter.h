/* The thread that waits for copies from devices into slots, and paces the deferred ones. Only it
 * waits inside CUDA, so the caller's waits can always end. It is started by the first use of CUDA.
 * All but init, start and free need the lock. */
#ifndef CKPTD_LIB_STAGING_DEVICE_WAITER_H
#define CKPTD_LIB_STAGING_DEVICE_WAITER_H

#include "client/lib/base/library_thread.h"
#include "client/lib/base/waiter.h"
#include "client/lib/cuda/paced_copy.h"
#include "client/lib/slots/slot.h"
#include "client/lib/staging/copy_list.h"
#include "proto/message.h"

/* Either may be NULL. */
typedef struct device_copies {
    cuda_batch *batch;      /* under way */
    cuda_paced_copy *paced; /* of deferred tensors, and not queued yet */
} device_copies;

static inline bool device_copies_exist(const device_copies *copies)
{
    return copies->batch != NULL || copies->paced != NULL;
}

/* One save's copies into a slot, of which it is a user. */
typedef struct device_job {
    slot *target;      /* NULL once it is done */
    uint64_t sequence; /* of an accepted save; 0 if a call waits for it, or did */
    device_copies copies;
    bool is_hurried; /* a fence is waiting, so pacing would help nobody */
    bool is_cancelled;
    ckptd_error result;
} device_job;

/* No device reads that save's tensors any more. Called with the lock held. */
typedef void device_waiter_done(void *context, uint64_t sequence, const ckptd_error *result);

typedef struct device_waiter {
    handle_sync *sync;
    device_waiter_done *on_done;
    void *context;
    library_thread thread;
    cuda_stager *stager; /* NULL until CUDA is used; the caller's thread sets it */
    device_job jobs[MESSAGE_MAX_QUEUED + MESSAGE_MAX_SLOTS];
} device_waiter;

void device_waiter_init(device_waiter *self, handle_sync *sync, device_waiter_done *on_done,
                        void *context);

/* Loads CUDA and starts the thread, unless that has been done. */
ckptd_code device_waiter_start(device_waiter *self, ckptd_error *error);

/* Once the thread has been joined. */
void device_waiter_free(device_waiter *self);

/* ---- Copies of an accepted save, which end in `on_done` ---- */

/* Takes ownership of the copies. */
void device_waiter_submit(device_waiter *self, uint64_t sequence, device_copies copies,
                          slot *target);

/* These do nothing if the save has no copies left. Cancelling drops those that are not queued. */
void device_waiter_hurry(device_waiter *self, uint64_t sequence);
void device_waiter_cancel(device_waiter *self, uint64_t sequence);

/* ---- Copies that the caller's thread waits for ---- */

/* Takes ownership of `batch`, which may be NULL. `started` is the result of queueing it, and its
 * failure is in `error`. If the wait fails first, the copies are abandoned, and the slot stays busy
 * until they are done. */
ckptd_code device_waiter_await(device_waiter *self, ckptd_code started, cuda_batch *batch,
                               slot *target, waiter *wait, ckptd_error *error);

/* Waits in the same way for the work now queued on the streams of `list`. A copy into an unpinned
 * slot would wait for it inside CUDA, where neither the timeout nor an interrupt can end that. */
ckptd_code device_waiter_await_streams(device_waiter *self, const copy_list *list, slot *target,
                                       ckptd_error *error);

bool device_waiter_has_abandoned_copies(const device_waiter *self);
ckptd_code device_waiter_await_abandoned_copies(device_waiter *self, ckptd_error *error);

#endif

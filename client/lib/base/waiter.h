/* One wait of a caller's thread, however many pauses it takes. The user can interrupt it, and it
 * times out once nothing in the handle has advanced for the timeout. All of it needs the lock.
 *
 *     waiter wait = waiter_begin(sync);
 *     while (!is_done) {
 *         TRY(waiter_pause(&wait, "the thing", error));
 *     }
 */
#ifndef CKPTD_LIB_BASE_WAITER_H
#define CKPTD_LIB_BASE_WAITER_H

#include "client/lib/base/sync.h"

typedef struct waiter {
    handle_sync *sync;
    const ckptd_hooks *hooks;
    uint64_t began_ms;
    uint64_t polled_ms;
} waiter;

waiter waiter_begin(handle_sync *sync);

/* For a thread that has borrowed the handle, and has hooks of its own. The handle's warnings then
 * stay queued for its owner. */
waiter waiter_begin_with(handle_sync *sync, const ckptd_hooks *hooks);

uint64_t waiter_elapsed_ms(const waiter *wait);

/* Sleeps until something changes, or for a moment, with the lock released. The message of a failure
 * says that it was waiting for `awaited`. */
ckptd_code waiter_pause(waiter *wait, const char *awaited, ckptd_error *error);

/* Lets the hooks run if they are due, as a pause does, but neither sleeps nor times out. */
ckptd_code waiter_poll(waiter *wait, const char *awaited, ckptd_error *error);

#endif

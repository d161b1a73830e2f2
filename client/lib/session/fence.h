/* Ending the library's use of the caller's tensors. It owns the save with deferred tensors, of
 * which there is one at most, since the next save fences it. All but init and free need the lock.
 */
#ifndef CKPTD_LIB_SESSION_FENCE_H
#define CKPTD_LIB_SESSION_FENCE_H

#include "client/lib/session/daemon_sync.h"
#include "client/lib/staging/background_copier.h"
#include "client/lib/staging/device_waiter.h"

typedef struct fence_state {
    handle_sync *sync;
    ledger *saves;
    trainer_report *report;
    daemon_sync *daemon;
    device_waiter *devices;

    background_copier copier;
    uint64_t sequence; /* of the deferred save; 0 once its fence has ended */
    uint64_t stall_ns; /* of that save, so far */
} fence_state;

/* It borrows the parts. Freeing ends the copier's threads. */
void fence_init(fence_state *self, handle_sync *sync, ledger *saves, trainer_report *report,
                daemon_sync *daemon, device_waiter *devices);
void fence_free(fence_state *self);

/* Makes `sequence` the deferred save, and starts on its host tensors, taking the list. */
void fence_defer(fence_state *self, uint64_t sequence, copy_list *on_host, const copy_range *range);

/* Counts the stall of a call of save. `sequence` is 0 if the save was not accepted. Monitors get
 * one stall for each save, so they hear of a deferred one's when its fence has ended. */
void fence_count_save_stall(fence_state *self, uint64_t sequence, uint64_t stall_ns);

/* Fences the deferred save, if there is one. A thread that has borrowed the handle may call it too,
 * with its own hooks. */
ckptd_code fence_deferred(fence_state *self, const ckptd_hooks *hooks, ckptd_error *error);

/* ckptd_fence, ckptd_finish_copy and ckptd_abandon. */
ckptd_code fence_all(fence_state *self, ckptd_error *error);
ckptd_code fence_finish_copy(fence_state *self, ckptd_error *error);
ckptd_code fence_abandon(fence_state *self, const char *reason, ckptd_error *error);

#endif

/* A fence copies what is left of the deferred host tensors, waits for the devices, lets the save go
 * on, and waits until the daemon has it.
 *
 * When something fails:
 * - A wait times out or is interrupted. The save goes on only once a fence has seen all of it
 *   copied, since the caller may have written to tensors that were still being read.
 * - A copy fails, or the caller abandons the save. It fails once no tensor is read any more.
 * - Two threads fence at once, as a reader that borrows the handle does. Each looks the save up
 *   afresh after every wait, and the quicker one counts the stall. */
#include "client/lib/session/fence.h"

#include <assert.h>

#include "common/util/clock.h"

void fence_init(fence_state *self, handle_sync *sync, ledger *saves, trainer_report *report,
                daemon_sync *daemon, device_waiter *devices)
{
    *self = (fence_state){
        .sync = sync, .saves = saves, .report = report, .daemon = daemon, .devices = devices};
    background_copier_init(&self->copier);
}

void fence_free(fence_state *self)
{
    background_copier_free(&self->copier);
}

void fence_defer(fence_state *self, uint64_t sequence, copy_list *on_host, const copy_range *range)
{
    assert(self->sequence == 0);
    self->sequence = sequence;
    self->stall_ns = 0;
    background_copier_start(&self->copier, on_host, range, self->sync->config->copy_threads);
}

void fence_count_save_stall(fence_state *self, uint64_t sequence, uint64_t stall_ns)
{
    if (sequence != 0 && sequence == self->sequence) {
        self->stall_ns += stall_ns;
    } else {
        trainer_report_stall(self->report, stall_ns);
    }
}

static void count_stall(fence_state *self, uint64_t sequence, uint64_t began_ns, bool has_ended)
{
    if (self->sequence != sequence) {
        return;
    }
    const uint64_t stall_ns = clock_ns() - began_ns;
    self->report->totals.last_stall_ns += stall_ns;
    self->report->totals.total_stall_ns += stall_ns;
    self->stall_ns += stall_ns;
    if (has_ended) {
        self->sequence = 0;
        trainer_report_stall(self->report, self->stall_ns);
        daemon_sync_offer_report(self->daemon);
    }
}

static ckptd_code await_devices(fence_state *self, uint64_t sequence, waiter *wait,
                                ckptd_error *error)
{
    for (;;) {
        const pending_save *save = ledger_find(self->saves, sequence);
        if (save == NULL || !pending_save_is_on_device(save)) {
            return CKPTD_OK;
        }
        TRY(waiter_pause(wait, "saves to be staged", error));
    }
}

static ckptd_code finish_copy(fence_state *self, uint64_t sequence, waiter *wait,
                              ckptd_error *error)
{
    const pending_save *save = ledger_find(self->saves, sequence);
    if (save != NULL && pending_save_awaits_fence(save)) {
        device_waiter_hurry(self->devices, sequence);
        sync_unlock(self->sync);
        background_copier_finish(&self->copier, self->sync->config->copy_threads);
        sync_lock(self->sync);
        sync_note_progress(self->sync);
    }
    return await_devices(self, sequence, wait, error);
}

static ckptd_code pass_fence(fence_state *self, uint64_t sequence, waiter *wait, ckptd_error *error)
{
    TRY(finish_copy(self, sequence, wait, error));
    pending_save *save = ledger_find(self->saves, sequence);
    if (save != NULL && pending_save_awaits_fence(save)) {
        pending_save_pass_fence(save);
        daemon_sync_advance(self->daemon, save);
    }
    return daemon_sync_await_sent(self->daemon, sequence, wait, error);
}

ckptd_code fence_deferred(fence_state *self, const ckptd_hooks *hooks, ckptd_error *error)
{
    const uint64_t sequence = self->sequence;
    if (sequence == 0) {
        return CKPTD_OK;
    }
    const uint64_t began_ns = clock_ns();
    waiter wait = waiter_begin_with(self->sync, hooks);
    const ckptd_code code = pass_fence(self, sequence, &wait, error);
    count_stall(self, sequence, began_ns, code == CKPTD_OK);
    return code;
}

ckptd_code fence_all(fence_state *self, ckptd_error *error)
{
    TRY(fence_deferred(self, &self->sync->config->hooks, error));
    for (;;) {
        const pending_save *save = ledger_find_if(self->saves, pending_save_awaits_handover);
        if (save == NULL) {
            return device_waiter_await_abandoned_copies(self->devices, error);
        }
        const uint64_t sequence = save->sequence;
        waiter wait = waiter_begin(self->sync);
        TRY(await_devices(self, sequence, &wait, error));
        TRY(daemon_sync_await_sent(self->daemon, sequence, &wait, error));
    }
}

ckptd_code fence_finish_copy(fence_state *self, ckptd_error *error)
{
    const uint64_t sequence = self->sequence;
    if (sequence == 0) {
        return CKPTD_OK;
    }
    const uint64_t began_ns = clock_ns();
    waiter wait = waiter_begin(self->sync);
    const ckptd_code code = finish_copy(self, sequence, &wait, error);
    count_stall(self, sequence, began_ns, false);
    return code;
}

ckptd_code fence_abandon(fence_state *self, const char *reason, ckptd_error *error)
{
    const uint64_t sequence = self->sequence;
    pending_save *save = ledger_find(self->saves, sequence);
    if (save == NULL || !pending_save_is_copying(save)) {
        return CKPTD_OK;
    }
    const uint64_t began_ns = clock_ns();
    ckptd_error cause;
    error_format(&cause, CKPTD_ERR_INVALID, "%s", reason);
    pending_save_set_fault(save, &cause);
    background_copier_cancel(&self->copier);
    device_waiter_cancel(self->devices, sequence);
    if (pending_save_awaits_fence(save)) {
        pending_save_pass_fence(save);
    }
    daemon_sync_advance(self->daemon, save);

    waiter wait = waiter_begin(self->sync);
    const ckptd_code code = await_devices(self, sequence, &wait, error);
    count_stall(self, sequence, began_ns, code == CKPTD_OK);
    return code;
}

#include "client/lib/session/backpressure.h"

#include <inttypes.h>

#include "common/util/clock.h"

/* A slot that comes free as soon as the daemon reads its socket is worth this wait, uncounted. */
enum { DAEMON_PATIENCE_MS = 100 };

static void count_and_warn(ckptd *handle, uint64_t *count, const char *consequence)
{
    if (!sync_is_worth_warning(++*count)) {
        return;
    }
    /* A save that waits has not been accepted yet. */
    const uint64_t saves = handle->saves.saves_accepted + handle->report.totals.saves_skipped +
                           (handle->config.on_busy == CKPTD_BUSY_WAIT);
    sync_warn(&handle->sync,
              "%s: every slot is busy, so %s (%" PRIu64 " of %" PRIu64
              " saves so far). Save less often, or to a faster disk",
              handle->config.run_path, consequence, *count, saves);
}

ckptd_code backpressure_await_room(ckptd *handle, ckptd_error *error)
{
    waiter wait = waiter_begin(&handle->sync);
    while (ledger_count(&handle->saves) >= MESSAGE_MAX_QUEUED - MESSAGE_MAX_SLOTS) {
        TRY(waiter_pause(&wait, "earlier files and removals", error));
    }
    return CKPTD_OK;
}

static ckptd_code await_release(ckptd *handle, waiter *wait, ckptd_error *error)
{
    while (slot_pool_is_exhausted(&handle->pool)) {
        TRY(sync_check_not_replaced(&handle->sync, error));
        TRY(waiter_pause(wait, "a free slot", error));
    }
    return CKPTD_OK;
}

static ckptd_code await_disk(ckptd *handle, waiter *wait, ckptd_error *error)
{
    stall_totals *totals = &handle->report.totals;
    count_and_warn(handle, &totals->busy_waits, "training waits for the disk");
    const uint64_t began_ns = clock_ns();
    const ckptd_code code = await_release(handle, wait, error);
    totals->busy_wait_ns += clock_ns() - began_ns;
    return code;
}

ckptd_code backpressure_take_slot(ckptd *handle, const slot_request *wanted, int device,
                                  bool may_skip, slot **taken, ckptd_error *error)
{
    slot_pool *pool = &handle->pool;
    waiter wait = waiter_begin(&handle->sync);
    TRY(slot_pool_reserve(pool, wanted, device, &wait, error));
    while ((*taken = slot_pool_take(pool)) == NULL) {
        if (pool->memory.slots == 1) {
            /* A save in memory would hold the only slot for ever. */
            daemon_sync_flush(&handle->daemon, UINT64_MAX);
        }
        TRY(sync_check_not_replaced(&handle->sync, error));
        if (!slot_pool_is_exhausted(pool)) {
            TRY(slot_pool_pause(pool, &wait, error));
        } else if (ledger_has_overtaken_save(&handle->saves) &&
                   waiter_elapsed_ms(&wait) < DAEMON_PATIENCE_MS) {
            TRY(waiter_pause(&wait, "a free slot", error));
        } else if (may_skip && handle->config.on_busy == CKPTD_BUSY_SKIP) {
            count_and_warn(handle, &handle->report.totals.saves_skipped, "this save is skipped");
            return CKPTD_OK;
        } else {
            TRY(await_disk(handle, &wait, error));
        }
    }
    return CKPTD_OK;
}

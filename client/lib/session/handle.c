#include "client/lib/session/handle.h"

#include <assert.h>
#include <stdlib.h>
#include <unistd.h>

enum { STUCK_DEVICE_MS = 2000 };

static void on_pause(void *context)
{
    ckptd *handle = context;
    if (ledger_end_hold(&handle->saves)) {
        daemon_sync_wake(&handle->daemon);
    }
}

static void explain_timeout(void *context, ckptd_error *error)
{
    const ckptd *handle = context;
    daemon_sync_explain(&handle->daemon, error);
}

static void on_memory_request(void *context)
{
    ckptd *handle = context;
    daemon_sync_wake(&handle->daemon);
}

static void on_device_done(void *context, uint64_t sequence, const ckptd_error *result)
{
    ckptd *handle = context;
    pending_save *save = ledger_find(&handle->saves, sequence);
    assert(save != NULL); /* a save that is copying is never settled */
    if (result->code != CKPTD_OK) {
        pending_save_set_fault(save, result);
    }
    pending_save_leave_device(save);
    daemon_sync_advance(&handle->daemon, save);
}

ckptd *handle_create(void)
{
    ckptd *handle = calloc(1, sizeof *handle);
    if (handle == NULL) {
        return NULL;
    }
    handle_sync *sync = &handle->sync;
    handle->pid = getpid();
    open_run_init(&handle->run);
    handle->capture.staging.fd = -1;
    handle->config.run_path = handle->run.folder.path;
    sync_init(sync, &handle->config, explain_timeout, handle);
    sync->on_pause = on_pause;
    ledger_init(&handle->saves);
    slot_pool_init(&handle->pool, sync, on_memory_request, handle);
    daemon_sync_init(&handle->daemon, sync, &handle->run, &handle->saves, &handle->pool,
                     &handle->report);
    device_waiter_init(&handle->devices, sync, on_device_done, handle);
    fence_init(&handle->fence, sync, &handle->saves, &handle->report, &handle->daemon,
               &handle->devices);
    return handle;
}

ckptd_code handle_start(ckptd *handle, ckptd_error *error)
{
    TRY(slot_pool_start(&handle->pool, error));
    return daemon_sync_start(&handle->daemon, error);
}

/* These two threads call CUDA, and may never come back from a stuck device. */
static bool join_device_users(ckptd *handle, bool suspects_device)
{
    if (handle->devices.stager == NULL) {
        library_thread_join(&handle->pool.thread);
        return true;
    }
    const uint64_t patience_ms =
        suspects_device ? STUCK_DEVICE_MS : size_min(handle->config.timeout_ms, UINT32_MAX);
    const bool pool_ended = library_thread_join_within(&handle->pool.thread, patience_ms);
    const bool waiter_ended = library_thread_join_within(&handle->devices.thread, patience_ms);
    return pool_ended && waiter_ended;
}

void handle_destroy(ckptd *handle)
{
    sync_lock(&handle->sync);
    handle->sync.stopping = true;
    const bool finished = ledger_oldest(&handle->saves) == NULL;
    const bool suspects_device = !finished || device_waiter_has_abandoned_copies(&handle->devices);
    sync_notify(&handle->sync);
    sync_unlock_and_warn(&handle->sync);

    fence_free(&handle->fence);
    daemon_sync_stop(&handle->daemon);
    folder_close(&handle->capture.staging);
    open_run_close(&handle->run, finished && !handle->registration.superseded);
    if (!join_device_users(handle, suspects_device)) {
        return; /* the device may yet write to the slots, so they and the handle are left to it */
    }
    slot_pool_free(&handle->pool);
    device_waiter_free(&handle->devices);
    ledger_free(&handle->saves);
    sync_free(&handle->sync);
    save_history_free(&handle->history);
    free(handle);
}

ckptd_code handle_check(const ckptd *handle, ckptd_error *error)
{
    if (handle == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "the handle is NULL");
    }
    if (handle->pid != getpid()) {
        return error_set(error, CKPTD_ERR_CLOSED,
                         "%s was opened by process %d, and this is a forked child of it",
                         handle->config.run_path, handle->pid);
    }
    return CKPTD_OK;
}

ckptd_code handle_check_run(const ckptd *handle, ckptd_error *error)
{
    TRY(handle_check(handle, error));
    if (handle->run.only_files) {
        return error_set(error, CKPTD_ERR_INVALID, "this handle is for lone files, and has no run");
    }
    return CKPTD_OK;
}

ckptd_stats handle_stats(const ckptd *handle)
{
    const stall_totals *totals = &handle->report.totals;
    ckptd_stats stats = {.epoch = handle->run.epoch.number,
                         .saves_accepted = handle->saves.saves_accepted,
                         .saves_durable = handle->saves.saves_durable,
                         .saves_failed = handle->saves.saves_failed,
                         .saves_superseded = handle->saves.saves_superseded,
                         .saves_skipped = totals->saves_skipped,
                         .saves_windowed = totals->saves_windowed,
                         .busy_waits = totals->busy_waits,
                         .busy_wait_ns = totals->busy_wait_ns,
                         .last_stall_ns = totals->last_stall_ns,
                         .total_stall_ns = totals->total_stall_ns,
                         .restored_from_memory_bytes = handle->restored_from_memory_bytes};
    slot_pool_fill_stats(&handle->pool, &stats);
    daemon_sync_fill_stats(&handle->daemon, &stats);
    return stats;
}

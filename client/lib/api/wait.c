#include "client/lib/api/wait.h"

#include <inttypes.h>

#include "client/lib/base/abi.h"

typedef enum wait_goal {
    GOAL_DURABLE, /* but for the save that is to stay in memory */
    GOAL_SETTLED
} wait_goal;

/* Waits for all up to `last`. */
static ckptd_code wait_for(ckptd *handle, const ckptd_hooks *hooks, uint64_t last, wait_goal goal,
                           ckptd_error *error)
{
    TRY(fence_deferred(&handle->fence, hooks, error));
    waiter wait = waiter_begin_with(&handle->sync, hooks);
    for (;;) {
        if (goal == GOAL_SETTLED) {
            daemon_sync_flush(&handle->daemon, last);
        }
        if (ledger_is_done(&handle->saves, last, goal == GOAL_DURABLE)) {
            return CKPTD_OK;
        }
        TRY(waiter_pause(&wait, "saves to become durable", error));
    }
}

ckptd_code wait_until_pruned(ckptd *handle, const ckptd_hooks *hooks, ckptd_error *error)
{
    const uint64_t sequence = handle->daemon.sent.pruning_after;
    waiter wait = waiter_begin_with(&handle->sync, hooks);
    while (sequence != 0 && handle->daemon.sent.pruning_after == sequence) {
        TRY(waiter_pause(&wait, "old checkpoints to be pruned", error));
    }
    return CKPTD_OK;
}

ckptd_code wait_until_settled(ckptd *handle, const ckptd_hooks *hooks, ckptd_error *error)
{
    TRY(wait_for(handle, hooks, handle->saves.last_sequence, GOAL_SETTLED, error));
    return wait_until_pruned(handle, hooks, error);
}

void ckptd_flush(ckptd *handle)
{
    ckptd_error error;
    if (handle_check(handle, &error) != CKPTD_OK) {
        return;
    }
    sync_lock(&handle->sync);
    if (fence_deferred(&handle->fence, &handle->config.hooks, &error) != CKPTD_OK) {
        sync_warn(&handle->sync, "%s", error.message);
    }
    daemon_sync_flush(&handle->daemon, UINT64_MAX);
    sync_unlock_and_warn(&handle->sync);
}

static ckptd_code wait_and_report(ckptd *handle, ckptd_ticket ticket, ckptd_error *error)
{
    ledger *saves = &handle->saves;
    const ckptd_hooks *hooks = &handle->config.hooks;
    if (ticket == CKPTD_ALL_SAVES) {
        TRY(wait_for(handle, hooks, saves->last_sequence, GOAL_DURABLE, error));
        TRY(wait_until_pruned(handle, hooks, error));
        return outcomes_report_all(&saves->settled, error);
    }
    if (ticket > saves->last_sequence) {
        return error_set(error, CKPTD_ERR_INVALID, "this handle gave out no ticket %" PRIu64,
                         ticket);
    }
    const pending_save *save = ledger_find(saves, ticket);
    const bool is_in_memory = save != NULL && pending_save_is_memory_only(save);
    TRY(wait_for(handle, hooks, ticket, is_in_memory ? GOAL_SETTLED : GOAL_DURABLE, error));
    return outcomes_report(&saves->settled, ticket, error);
}

ckptd_code ckptd_wait(ckptd *handle, ckptd_ticket ticket, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    sync_lock(&handle->sync);
    const ckptd_code code = wait_and_report(handle, ticket, error);
    sync_unlock_and_warn(&handle->sync);
    return code;
}

ckptd_state ckptd_save_state(ckptd *handle, ckptd_ticket ticket)
{
    ckptd_error ignored;
    if (handle_check(handle, &ignored) != CKPTD_OK) {
        return CKPTD_UNKNOWN;
    }
    sync_lock(&handle->sync);
    const ckptd_state state = ledger_state(&handle->saves, ticket);
    sync_unlock(&handle->sync);
    return state;
}

void ckptd_get_stats(ckptd *handle, ckptd_stats *stats)
{
    ckptd_stats ours = {0};
    ckptd_error ignored;
    if (handle_check(handle, &ignored) == CKPTD_OK) {
        sync_lock(&handle->sync);
        ours = handle_stats(handle);
        sync_unlock(&handle->sync);
    }
    if (stats != NULL) {
        abi_export(stats, &ours, sizeof ours);
    }
}

#include "client/lib/wait.h"

#include <inttypes.h>

#include "client/lib/sized.h"

/* Waits until no save up to `last` is behind `state`. */
static ckptd_code wait_for(ckptd *handle, const ckptd_hooks *hooks, uint64_t last,
                           ckptd_state state, ckptd_error *error)
{
    waiter wait = handle_waiter(handle);
    wait.hooks = hooks;
    for (;;) {
        const pending *behind = NULL;
        TAILQ_FOREACH (behind, &handle->saves.unsettled, link) {
            if (state == CKPTD_DURABLE || !behind->was_sent) {
                break;
            }
        }
        if (behind == NULL || behind->sequence > last) {
            return CKPTD_OK;
        }
        TRY(handle_pause(handle, &wait,
                         state == CKPTD_DURABLE ? "saves to become durable" : "saves to be staged",
                         error));
    }
}

ckptd_code wait_until_settled(ckptd *handle, const ckptd_hooks *hooks, ckptd_error *error)
{
    return wait_for(handle, hooks, handle->saves.last_sequence, CKPTD_DURABLE, error);
}

ckptd_code ckptd_fence(ckptd *handle, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    pthread_mutex_lock(&handle->mutex);
    const ckptd_code code =
        wait_for(handle, &handle->hooks, handle->saves.last_sequence, CKPTD_STAGED, error);
    handle_unlock(handle);
    return code;
}

static ckptd_code wait_and_report(ckptd *handle, ckptd_ticket ticket, ckptd_error *error)
{
    if (ticket == CKPTD_ALL_SAVES) {
        TRY(wait_until_settled(handle, &handle->hooks, error));
        return ledger_report_all(&handle->saves, error);
    }
    if (ticket > handle->saves.last_sequence) {
        return error_set(error, CKPTD_ERR_INVALID, "this handle gave out no ticket %" PRIu64,
                         ticket);
    }
    TRY(wait_for(handle, &handle->hooks, ticket, CKPTD_DURABLE, error));
    return ledger_report(&handle->saves, ticket, error);
}

ckptd_code ckptd_wait(ckptd *handle, ckptd_ticket ticket, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    pthread_mutex_lock(&handle->mutex);
    const ckptd_code code = wait_and_report(handle, ticket, error);
    handle_unlock(handle);
    return code;
}

ckptd_state ckptd_save_state(ckptd *handle, ckptd_ticket ticket)
{
    ckptd_error ignored;
    if (handle_check(handle, &ignored) != CKPTD_OK) {
        return CKPTD_UNKNOWN;
    }
    pthread_mutex_lock(&handle->mutex);
    const ckptd_state state = ledger_state(&handle->saves, ticket);
    pthread_mutex_unlock(&handle->mutex);
    return state;
}

void ckptd_get_stats(ckptd *handle, ckptd_stats *stats)
{
    ckptd_stats ours = {0};
    ckptd_error ignored;
    if (handle_check(handle, &ignored) == CKPTD_OK) {
        pthread_mutex_lock(&handle->mutex);
        ours = handle->stats;
        ours.epoch = handle->era.number;
        ours.slot_bytes = handle->keeper.slot_bytes;
        ours.slots = handle->keeper.granted;
        ours.pinned = keeper_count_pinned(&handle->keeper);
        pthread_mutex_unlock(&handle->mutex);
    }
    if (stats != NULL) {
        sized_export(stats, &ours, sizeof ours);
    }
}

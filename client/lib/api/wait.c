#include "client/lib/api/wait.h"

#include <inttypes.h>

#include "client/lib/api/fence.h"
#include "client/lib/base/abi.h"

typedef enum goal {
    GOAL_DURABLE, /* but for the save that is to stay in memory */
    GOAL_SETTLED
} goal;

static bool is_behind(const pending *save, goal wanted)
{
    if (wanted == GOAL_SETTLED || !save->was_sent || !save->memory_only || save->flush_wanted) {
        return true;
    }
    /* If there is a later save, this one is about to be superseded. */
    while ((save = TAILQ_NEXT(save, link)) != NULL && save->is_removal) {
    }
    return save != NULL;
}

/* Waits until nothing up to `last` is behind. */
static ckptd_code wait_for(ckptd *handle, const ckptd_hooks *hooks, uint64_t last, goal wanted,
                           ckptd_error *error)
{
    TRY(fence_deferred(handle, hooks, error));
    waiter wait = handle_waiter(handle);
    wait.hooks = hooks;
    for (;;) {
        if (wanted == GOAL_SETTLED) {
            ledger_flush(handle, last);
        }
        const pending *behind = TAILQ_FIRST(&handle->saves.unsettled);
        while (behind != NULL && !is_behind(behind, wanted)) {
            behind = TAILQ_NEXT(behind, link);
        }
        if (behind == NULL || behind->sequence > last) {
            return CKPTD_OK;
        }
        TRY(handle_pause(handle, &wait, "saves to become durable", error));
    }
}

ckptd_code wait_until_settled(ckptd *handle, const ckptd_hooks *hooks, ckptd_error *error)
{
    return wait_for(handle, hooks, handle->saves.last_sequence, GOAL_SETTLED, error);
}

void ckptd_flush(ckptd *handle)
{
    ckptd_error error;
    if (handle_check(handle, &error) == CKPTD_OK) {
        pthread_mutex_lock(&handle->mutex);
        if (fence_deferred(handle, &handle->hooks, &error) != CKPTD_OK) {
            handle_warn(handle, "%s", error.message);
        }
        ledger_flush(handle, UINT64_MAX);
        handle_unlock(handle);
    }
}

static ckptd_code wait_and_report(ckptd *handle, ckptd_ticket ticket, ckptd_error *error)
{
    if (ticket == CKPTD_ALL_SAVES) {
        TRY(wait_for(handle, &handle->hooks, handle->saves.last_sequence, GOAL_DURABLE, error));
        return ledger_report_all(&handle->saves, error);
    }
    if (ticket > handle->saves.last_sequence) {
        return error_set(error, CKPTD_ERR_INVALID, "this handle gave out no ticket %" PRIu64,
                         ticket);
    }
    const pending *save = ledger_find(&handle->saves, ticket);
    TRY(wait_for(handle, &handle->hooks, ticket,
                 save != NULL && save->memory_only ? GOAL_SETTLED : GOAL_DURABLE, error));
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
        ours.slot_bytes = handle->memory.slot_bytes;
        ours.slots = handle->memory.slots;
        ours.windowed = handle->memory.slot_bytes < handle->memory.needed_bytes &&
                        handle->memory.answers == handle->memory.requests &&
                        handle->memory.slots > 0;
        ours.pinned = slot_pool_count_pinned(&handle->keeper);
        pthread_mutex_unlock(&handle->mutex);
    }
    if (stats != NULL) {
        abi_export(stats, &ours, sizeof ours);
    }
}

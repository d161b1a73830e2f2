#include "client/lib/api/fence.h"

#include <inttypes.h>

#include "client/lib/base/abi.h"
#include "client/lib/staging/device_waiter.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"

static bool is_unsent(const pending *save)
{
    return save != NULL && !save->is_removal && !save->was_sent && !save->is_held;
}

ckptd_code fence_await_sent(ckptd *handle, uint64_t sequence, waiter *wait, ckptd_error *error)
{
    const uint64_t failures = handle->link.failures;
    const uint64_t began_ms = clock_ms();
    bool counted = false;
    for (pending *save = NULL; is_unsent(save = ledger_find(&handle->saves, sequence));) {
        if (!counted && handle->link.talk.mute && clock_ms() - began_ms >= HOOKS_POLL_MS) {
            handle_warn(handle,
                        "%s: the daemon is stopping, so this save waits until it has written the "
                        "earlier ones",
                        handle->run.path);
            handle->stats.busy_waits++;
            counted = true;
        }
        if (handle->link.failures != failures) {
            handle_warn(handle, "%s; this process holds the save until there is a daemon again",
                        handle->link.problem.message);
            save->is_held = true;
            break;
        }
        TRY(handle_pause(handle, wait, "the daemon to take the save", error));
    }
    return CKPTD_OK;
}

static ckptd_code await_devices(ckptd *handle, uint64_t sequence, waiter *wait, ckptd_error *error)
{
    for (const pending *save = NULL;
         (save = ledger_find(&handle->saves, sequence)) != NULL && pending_is_on_device(save);) {
        TRY(handle_pause(handle, wait, "saves to be staged", error));
    }
    return CKPTD_OK;
}

static ckptd_code finish_copy(ckptd *handle, uint64_t sequence, waiter *wait, ckptd_error *error)
{
    pending *save = ledger_find(&handle->saves, sequence);
    if (save != NULL && save->awaits_fence) {
        save->is_hurried = true;
        pthread_mutex_unlock(&handle->mutex);
        background_copier_finish(&handle->deferred.host, handle->threads);
        pthread_mutex_lock(&handle->mutex);
        handle->progress_ms = clock_ms();
    }
    return await_devices(handle, sequence, wait, error);
}

/* The save goes on only once a fence has seen all of it copied. After one that failed, the caller
 * may have written to tensors that were still being read. */
static ckptd_code release(ckptd *handle, uint64_t sequence, waiter *wait, ckptd_error *error)
{
    TRY(finish_copy(handle, sequence, wait, error));
    pending *save = ledger_find(&handle->saves, sequence);
    if (save != NULL && save->awaits_fence) {
        save->awaits_fence = false;
        device_waiter_pass_on(handle, save);
    }
    return fence_await_sent(handle, sequence, wait, error);
}

/* Monitors get one stall for each save, so they hear of it when its fence has ended. */
static void count_stall(ckptd *handle, uint64_t sequence, uint64_t began_ns, bool has_ended)
{
    deferral *own = &handle->deferred;
    if (own->sequence != sequence) {
        return; /* another thread's fence was quicker */
    }
    const uint64_t stall_ns = clock_ns() - began_ns;
    handle->stats.last_stall_ns += stall_ns;
    handle->stats.total_stall_ns += stall_ns;
    own->stall_ns += stall_ns;
    if (has_ended) {
        own->sequence = 0;
        trainer_report_stall(handle, own->stall_ns);
    }
}

ckptd_code fence_deferred(ckptd *handle, const ckptd_hooks *hooks, ckptd_error *error)
{
    const uint64_t sequence = handle->deferred.sequence;
    if (sequence == 0) {
        return CKPTD_OK;
    }
    const uint64_t began_ns = clock_ns();
    waiter wait = handle_waiter(handle);
    wait.hooks = hooks;
    const ckptd_code code = release(handle, sequence, &wait, error);
    count_stall(handle, sequence, began_ns, code == CKPTD_OK);
    return code;
}

static const pending *first_unsent(const ckptd *handle)
{
    const pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        if (is_unsent(each)) {
            return each;
        }
    }
    return NULL;
}

static ckptd_code fence(ckptd *handle, ckptd_error *error)
{
    TRY(fence_deferred(handle, &handle->hooks, error));
    for (const pending *save = NULL; (save = first_unsent(handle)) != NULL;) {
        const uint64_t sequence = save->sequence;
        waiter wait = handle_waiter(handle);
        TRY(await_devices(handle, sequence, &wait, error));
        TRY(fence_await_sent(handle, sequence, &wait, error));
    }
    return device_waiter_await_strays(handle, error);
}

ckptd_code ckptd_fence(ckptd *handle, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    pthread_mutex_lock(&handle->mutex);
    const ckptd_code code = fence(handle, error);
    handle_unlock(handle);
    return code;
}

ckptd_code ckptd_finish_copy(ckptd *handle, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    pthread_mutex_lock(&handle->mutex);
    ckptd_code code = CKPTD_OK;
    const uint64_t sequence = handle->deferred.sequence;
    if (sequence != 0) {
        const uint64_t began_ns = clock_ns();
        waiter wait = handle_waiter(handle);
        code = finish_copy(handle, sequence, &wait, error);
        count_stall(handle, sequence, began_ns, false);
    }
    handle_unlock(handle);
    return code;
}

static ckptd_code abandon(ckptd *handle, const char *reason, ckptd_error *error)
{
    const uint64_t sequence = handle->deferred.sequence;
    pending *save = ledger_find(&handle->saves, sequence);
    if (save == NULL || save->stage != PENDING_COPYING) {
        return CKPTD_OK;
    }
    const uint64_t began_ns = clock_ns();
    if (save->fault.code == CKPTD_OK) {
        error_format(&save->fault, CKPTD_ERR_INVALID, "%s", reason);
    }
    background_copier_cancel(&handle->deferred.host);
    save->awaits_fence = false;
    device_waiter_pass_on(handle, save);
    waiter wait = handle_waiter(handle);
    const ckptd_code code = await_devices(handle, sequence, &wait, error);
    count_stall(handle, sequence, began_ns, code == CKPTD_OK);
    return code;
}

ckptd_code ckptd_abandon(ckptd *handle, const char *reason, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    pthread_mutex_lock(&handle->mutex);
    const ckptd_code code = abandon(handle, reason != NULL ? reason : "it was abandoned", error);
    handle_unlock(handle);
    return code;
}

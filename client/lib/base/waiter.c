#include "client/lib/base/waiter.h"

#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/size.h"
#include "common/util/thread.h"

/* So long a gap between two polls means that this process was suspended. */
#define SUSPENDED_MS (20 * HOOKS_POLL_MS)

waiter waiter_begin(handle_sync *sync)
{
    return waiter_begin_with(sync, &sync->config->hooks);
}

waiter waiter_begin_with(handle_sync *sync, const ckptd_hooks *hooks)
{
    const uint64_t now_ms = clock_ms();
    return (waiter){sync, hooks, now_ms, now_ms};
}

uint64_t waiter_elapsed_ms(const waiter *wait)
{
    return clock_ms() - wait->began_ms;
}

ckptd_code waiter_pause(waiter *wait, const char *awaited, ckptd_error *error)
{
    handle_sync *sync = wait->sync;
    const handle_config *config = sync->config;
    if (sync->on_pause != NULL) {
        sync->on_pause(sync->context);
    }
    const uint64_t now_ms = clock_ms();
    if (now_ms - wait->polled_ms < HOOKS_POLL_MS) {
        thread_cond_wait_ms(&sync->changed, &sync->mutex, HOOKS_POLL_MS);
        return CKPTD_OK;
    }
    if (now_ms - wait->polled_ms > SUSPENDED_MS) {
        wait->began_ms = now_ms; /* the other threads have yet to catch up */
    }
    if (now_ms - size_max(wait->began_ms, sync->progress_ms) >= config->timeout_ms) {
        error_format(error, CKPTD_ERR_TIMEOUT, "%s: no progress for %g s while waiting for %s",
                     config->run_path, (double)config->timeout_ms / 1000, awaited);
        sync->explain_timeout(sync->context, error);
        return error_code(error);
    }
    return waiter_poll(wait, awaited, error);
}

ckptd_code waiter_poll(waiter *wait, const char *awaited, ckptd_error *error)
{
    handle_sync *sync = wait->sync;
    if (clock_ms() - wait->polled_ms < HOOKS_POLL_MS) {
        return CKPTD_OK;
    }
    if (wait->hooks == &sync->config->hooks) {
        sync_unlock_and_warn(sync);
    } else {
        sync_unlock(sync);
    }
    const ckptd_code code = hooks_check(wait->hooks, error);
    wait->polled_ms = clock_ms();
    sync_lock(sync);
    if (code != CKPTD_OK) {
        return error_suffix(error, " while waiting for %s", awaited);
    }
    return CKPTD_OK;
}

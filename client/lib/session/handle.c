#include "client/lib/session/handle.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/thread.h"

enum { MAX_QUEUED_WARNINGS = 32 };

ckptd_code handle_check(const ckptd *handle, ckptd_error *error)
{
    if (handle == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "the handle is NULL");
    }
    if (handle->pid != getpid()) {
        return error_set(error, CKPTD_ERR_CLOSED,
                         "%s was opened by process %d, and this is a forked child of it",
                         handle->run.path, handle->pid);
    }
    return CKPTD_OK;
}

ckptd_code handle_check_current(const ckptd *handle, ckptd_error *error)
{
    return !handle->replaced
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_CLOSED,
                           "%s was opened again by this process, which closed this handle",
                           handle->run.path);
}

void handle_advanced(ckptd *handle)
{
    handle->progress_ms = clock_ms();
    pthread_cond_broadcast(&handle->changed);
}

void handle_warn(ckptd *handle, const char *format, ...)
{
    char *message = NULL;
    va_list arguments;
    va_start(arguments, format);
    const bool printed = vasprintf(&message, format, arguments) >= 0;
    va_end(arguments);
    if (printed && (handle->warnings.count == MAX_QUEUED_WARNINGS ||
                    !array_push(&handle->warnings, message))) {
        free(message);
    }
}

void handle_unlock(ckptd *handle)
{
    char *messages[MAX_QUEUED_WARNINGS];
    const size_t count = handle->warnings.count;
    for (size_t i = 0; i < count; i++) {
        messages[i] = handle->warnings.items[i];
    }
    handle->warnings.count = 0;
    pthread_mutex_unlock(&handle->mutex);
    for (size_t i = 0; i < count; i++) {
        hooks_warn(&handle->hooks, "%s", messages[i]);
        free(messages[i]);
    }
}

waiter handle_waiter(const ckptd *handle)
{
    const uint64_t now_ms = clock_ms();
    return (waiter){&handle->hooks, now_ms, now_ms};
}

static ckptd_code time_out(const ckptd *handle, const char *awaited, ckptd_error *error)
{
    error_format(error, CKPTD_ERR_TIMEOUT, "%s: no progress for %g s while waiting for %s",
                 handle->run.path, (double)handle->timeout_ms / 1000, awaited);
    const pending *copying = ledger_find_on_device(&handle->saves);
    if (copying != NULL) {
        return error_suffix(error, "; the device has not finished copying step %" PRId64,
                            copying->step);
    }
    const pending *oldest = TAILQ_FIRST(&handle->saves.unsettled);
    if (oldest != NULL && !oldest->is_removal) {
        error_format_suffix(error, "; step %" PRId64 " is not durable yet", oldest->step);
    }
    connection_explain(handle, error);
    return error_code(error);
}

ckptd_code handle_pause(ckptd *handle, waiter *wait, const char *awaited, ckptd_error *error)
{
    const uint64_t now_ms = clock_ms();
    if (now_ms - wait->polled_ms < HOOKS_POLL_MS) {
        thread_cond_wait_ms(&handle->changed, &handle->mutex, HOOKS_POLL_MS);
        return CKPTD_OK;
    }
    /* A long gap means that this process was suspended, and its threads have yet to catch up. */
    if (now_ms - wait->polled_ms > 20 * HOOKS_POLL_MS) {
        wait->began_ms = now_ms;
    }
    if (now_ms - size_max(wait->began_ms, handle->progress_ms) >= handle->timeout_ms) {
        return time_out(handle, awaited, error);
    }
    return handle_poll(handle, wait, awaited, error);
}

ckptd_code handle_poll(ckptd *handle, waiter *wait, const char *awaited, ckptd_error *error)
{
    if (clock_ms() - wait->polled_ms < HOOKS_POLL_MS) {
        return CKPTD_OK;
    }
    if (wait->hooks == &handle->hooks) {
        handle_unlock(handle);
    } else {
        pthread_mutex_unlock(&handle->mutex);
    }
    const ckptd_code code = hooks_check(wait->hooks, error);
    wait->polled_ms = clock_ms();
    pthread_mutex_lock(&handle->mutex);
    return code == CKPTD_OK ? CKPTD_OK : error_suffix(error, " while waiting for %s", awaited);
}

#include "client/lib/base/sync.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/thread.h"

void sync_init(handle_sync *sync, const handle_config *config,
               void (*explain_timeout)(void *context, ckptd_error *error), void *context)
{
    *sync = (handle_sync){.config = config, .explain_timeout = explain_timeout, .context = context};
    pthread_mutex_init(&sync->mutex, NULL);
    thread_cond_init(&sync->changed);
}

void sync_free(handle_sync *sync)
{
    sync_lock(sync);
    sync_unlock_and_warn(sync);
    pthread_cond_destroy(&sync->changed);
    pthread_mutex_destroy(&sync->mutex);
}

void sync_lock(handle_sync *sync)
{
    pthread_mutex_lock(&sync->mutex);
}

void sync_unlock(handle_sync *sync)
{
    pthread_mutex_unlock(&sync->mutex);
}

void sync_unlock_and_warn(handle_sync *sync)
{
    char *messages[SYNC_MAX_WARNINGS];
    const size_t count = sync->warning_count;
    memcpy(messages, sync->warnings, count * sizeof *messages);
    sync->warning_count = 0;
    sync_unlock(sync);
    for (size_t i = 0; i < count; i++) {
        hooks_warn(&sync->config->hooks, "%s", messages[i]);
        free(messages[i]);
    }
}

void sync_sleep(handle_sync *sync)
{
    /* NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions,cert-con36-c,cert-con54-cpp) */
    pthread_cond_wait(&sync->changed, &sync->mutex); /* callers loop */
}

void sync_notify(handle_sync *sync)
{
    pthread_cond_broadcast(&sync->changed);
}

void sync_note_progress(handle_sync *sync)
{
    sync->progress_ms = clock_ms();
}

void sync_notify_progress(handle_sync *sync)
{
    sync_note_progress(sync);
    sync_notify(sync);
}

void sync_warn(handle_sync *sync, const char *format, ...)
{
    if (sync->warning_count == SYNC_MAX_WARNINGS) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&sync->warnings[sync->warning_count], format, arguments) >= 0) {
        sync->warning_count++;
    }
    va_end(arguments);
}

ckptd_code sync_check_not_replaced(const handle_sync *sync, ckptd_error *error)
{
    if (sync->replaced) {
        return error_set(error, CKPTD_ERR_CLOSED,
                         "%s was opened again by this process, which closed this handle",
                         sync->config->run_path);
    }
    return CKPTD_OK;
}

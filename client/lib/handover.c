#include "client/lib/handover.h"

#include <inttypes.h>

#include "proto/base/thread.h"

static pending *next_copying(const ckptd *handle)
{
    pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        if (each->stage == PENDING_COPYING) {
            return each;
        }
    }
    return NULL;
}

/* No other thread settles a save that is copying, so it stays put while the mutex is released. */
static void hand_over(ckptd *handle, pending *save)
{
    pthread_mutex_unlock(&handle->mutex);
    ckptd_error error;
    const ckptd_code code = cuda_stage_finish(save->copies, &error);
    pthread_mutex_lock(&handle->mutex);
    save->copies = NULL;
    if (code == CKPTD_OK) {
        save->stage = PENDING_READY;
        handle_advanced(handle);
    } else {
        error_format_prefix(&error, "saving step %" PRId64, save->step);
        save->place->tainted = true;
        ledger_settle(handle, save, &error);
    }
    link_wake(handle);
}

static void *run_handover(void *argument)
{
    ckptd *handle = argument;
    pthread_mutex_lock(&handle->mutex);
    for (pending *save = NULL; (save = next_copying(handle)) != NULL || !handle->stopping;) {
        if (save != NULL) {
            hand_over(handle, save);
        } else {
            pthread_cond_wait(&handle->changed, &handle->mutex);
        }
    }
    pthread_mutex_unlock(&handle->mutex);
    return NULL;
}

ckptd_code handover_start(ckptd *handle, ckptd_error *error)
{
    if (handle->stager == NULL) {
        TRY(cuda_stager_create(&handle->stager, error));
    }
    if (!handle->handover_started) {
        TRY(thread_start(&handle->handover_thread, "ckptd-handover", run_handover, handle, error));
        handle->handover_started = true;
    }
    return CKPTD_OK;
}

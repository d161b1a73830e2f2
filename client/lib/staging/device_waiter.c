#include "client/lib/staging/device_waiter.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/util/clock.h"
#include "common/util/thread.h"

void device_waiter_pass_on(ckptd *handle, pending *save)
{
    if (save->awaits_fence || pending_is_on_device(save)) {
        handle_advanced(handle);
        return;
    }
    if (save->fault.code == CKPTD_OK) {
        save->stage = PENDING_READY;
        handle_advanced(handle);
    } else {
        ckptd_error error = save->fault;
        error_format_prefix(&error, "saving step %" PRId64, save->step);
        save->place->held = (slot_contents){0}; /* so that it is the next to be overwritten */
        trainer_report_failure(handle, save->sequence, save->step, &error);
        ledger_settle(handle, save, &error);
    }
    connection_wake(handle);
}

static void note_outcome(pending *save, ckptd_code code, const ckptd_error *error)
{
    save->place->tainted |= code != CKPTD_OK;
    if (code != CKPTD_OK && save->fault.code == CKPTD_OK) {
        save->fault = *error;
    }
}

static void pace(ckptd *handle, pending *save)
{
    ckptd_error error;
    while (save->fault.code == CKPTD_OK && !cuda_pacer_is_done(save->pacer)) {
        if (handle->stopping) {
            error_format(&save->fault, CKPTD_ERR_CLOSED, "the run was closed");
            break;
        }
        const bool is_hurried = save->is_hurried;
        pthread_mutex_unlock(&handle->mutex);
        const ckptd_code code = cuda_pacer_step(save->pacer, is_hurried, &error);
        pthread_mutex_lock(&handle->mutex);
        note_outcome(save, code, &error);
        handle->progress_ms = clock_ms();
    }
    cuda_pacer_free(save->pacer);
    save->pacer = NULL;
}

/* No other thread settles a save that is on a device, so it stays put while the mutex is released.
 */
static void hand_over(ckptd *handle, pending *save)
{
    if (save->copies != NULL) {
        pthread_mutex_unlock(&handle->mutex);
        ckptd_error error;
        const ckptd_code code = cuda_stage_finish(save->copies, &error);
        pthread_mutex_lock(&handle->mutex);
        save->copies = NULL;
        note_outcome(save, code, &error);
    }
    if (save->pacer != NULL) {
        pace(handle, save);
    }
    device_waiter_pass_on(handle, save);
}

/* The index of a slot with awaited copies, or MESSAGE_MAX_SLOTS. */
static size_t next_awaited(const ckptd *handle)
{
    size_t index = 0;
    while (index < MESSAGE_MAX_SLOTS && handle->awaited[index].copies == NULL) {
        index++;
    }
    return index;
}

static void finish_awaited(ckptd *handle, size_t index)
{
    awaited_copies *awaited = &handle->awaited[index];
    slot *place = &handle->keeper.slots[index];
    cuda_batch *copies = awaited->copies;
    pthread_mutex_unlock(&handle->mutex);
    ckptd_error error = {CKPTD_OK, ""};
    error.code = cuda_stage_finish(copies, &error);
    pthread_mutex_lock(&handle->mutex);
    *awaited = (awaited_copies){NULL, error};
    place->tainted |= error.code != CKPTD_OK;
    slot_pool_give_back(handle, place);
    handle_advanced(handle);
}

static void *run_handover(void *argument)
{
    ckptd *handle = argument;
    pthread_mutex_lock(&handle->mutex);
    for (pending *save = NULL; (save = ledger_find_on_device(&handle->saves)) != NULL ||
                               device_waiter_has_strays(handle) || !handle->stopping;) {
        if (save != NULL) {
            hand_over(handle, save);
        } else if (device_waiter_has_strays(handle)) {
            finish_awaited(handle, next_awaited(handle));
        } else {
            pthread_cond_wait(&handle->changed, &handle->mutex);
        }
    }
    pthread_mutex_unlock(&handle->mutex);
    return NULL;
}

static ckptd_code await_batch(ckptd *handle, ckptd_code started, cuda_batch *copies, slot *place,
                              waiter *wait, const char *what, ckptd_error *error)
{
    if (copies == NULL) {
        return started;
    }
    awaited_copies *awaited = &handle->awaited[place - handle->keeper.slots];
    assert(awaited->copies == NULL);
    awaited->copies = copies;
    place->users++;
    pthread_cond_broadcast(&handle->changed);
    ckptd_error ended;
    while (awaited->copies != NULL) {
        if (handle_pause(handle, wait, what, &ended) != CKPTD_OK) {
            if (started != CKPTD_OK) {
                error_format_prefix(&ended, "%s; then", error->message);
            }
            *error = ended;
            return error_code(error);
        }
    }
    if (started == CKPTD_OK && awaited->result.code != CKPTD_OK) {
        *error = awaited->result;
        return error_code(error);
    }
    return started;
}

ckptd_code device_waiter_await(ckptd *handle, ckptd_code started, cuda_batch *copies, slot *place,
                               waiter *wait, ckptd_error *error)
{
    const char *what =
        started == CKPTD_OK ? "the device to copy a window" : "the device's earlier copies";
    return await_batch(handle, started, copies, place, wait, what, error);
}

ckptd_code device_waiter_await_streams(ckptd *handle, const copy_list *list, slot *place,
                                       ckptd_error *error)
{
    const size_t count = list->all.count;
    if (count == 0) {
        return CKPTD_OK;
    }
    /* Copies of no bytes are done as soon as their streams have got this far. */
    cuda_copy *empty = calloc(count, sizeof *empty);
    if (empty == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < count; i++) {
        empty[i] = list->all.items[i].copy;
        empty[i].size_bytes = 0;
    }
    pthread_mutex_unlock(&handle->mutex);
    cuda_batch *batch = NULL;
    const ckptd_code started = cuda_stage_start(handle->stager, NULL, empty, count, &batch, error);
    free(empty);
    pthread_mutex_lock(&handle->mutex);
    waiter wait = handle_waiter(handle);
    return await_batch(handle, started, batch, place, &wait,
                       "the work queued on the tensors' streams", error);
}

bool device_waiter_has_strays(const ckptd *handle)
{
    return next_awaited(handle) < MESSAGE_MAX_SLOTS;
}

ckptd_code device_waiter_await_strays(ckptd *handle, ckptd_error *error)
{
    waiter wait = handle_waiter(handle);
    while (device_waiter_has_strays(handle)) {
        TRY(handle_pause(handle, &wait, "the device's copies for a save that failed", error));
    }
    return CKPTD_OK;
}

ckptd_code device_waiter_start(ckptd *handle, ckptd_error *error)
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

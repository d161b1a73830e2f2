/* The thread takes one job at a time, the saves first and in order. It waits for the job's batch,
 * makes its paced copies, releases the slot, and tells the owner.
 *
 * When something fails:
 * - A copy fails. The slot is tainted, since nothing says that the device has stopped writing it.
 * - A device is stuck. So is this thread, but the callers' waits time out, and close leaves the
 *   thread behind with the slots.
 * - The handle is closed. Paced copies stop, and those that are queued are still awaited. */
#include "client/lib/staging/device_waiter.h"

#include <assert.h>
#include <stdlib.h>

static device_job *add_job(device_waiter *self, uint64_t sequence, device_copies copies,
                           slot *target)
{
    assert(self->thread.started && device_copies_exist(&copies));
    device_job *unused = NULL;
    for (device_job *each = self->jobs; each < self->jobs + COUNT_OF(self->jobs); each++) {
        if (each->target == NULL) {
            unused = each;
        }
    }
    assert(unused != NULL);
    slot_retain(target);
    *unused = (device_job){.target = target, .sequence = sequence, .copies = copies};
    sync_notify(self->sync);
    return unused;
}

static device_job *find_job(device_waiter *self, uint64_t sequence)
{
    for (device_job *each = self->jobs; each < self->jobs + COUNT_OF(self->jobs); each++) {
        if (each->target != NULL && each->sequence == sequence) {
            return each;
        }
    }
    return NULL;
}

/* ---- The waiter's thread ---- */

static device_job *next_job(device_waiter *self)
{
    device_job *oldest = NULL;
    for (device_job *each = self->jobs; each < self->jobs + COUNT_OF(self->jobs); each++) {
        if (each->target != NULL && each->sequence != 0 &&
            (oldest == NULL || each->sequence < oldest->sequence)) {
            oldest = each;
        }
    }
    return oldest != NULL ? oldest : find_job(self, 0);
}

static void note_result(device_job *job, ckptd_code code, const ckptd_error *error)
{
    if (code != CKPTD_OK) {
        slot_taint(job->target);
        job->result = *error;
    }
}

static void finish_batch(device_waiter *self, device_job *job)
{
    sync_unlock(self->sync);
    ckptd_error error;
    const ckptd_code code = cuda_stage_finish(job->copies.batch, &error);
    sync_lock(self->sync);
    note_result(job, code, &error);
}

static void pace(device_waiter *self, device_job *job)
{
    cuda_paced_copy *paced = job->copies.paced;
    while (job->result.code == CKPTD_OK && !job->is_cancelled && !cuda_paced_copy_is_done(paced)) {
        if (self->sync->stopping) {
            error_format(&job->result, CKPTD_ERR_CLOSED, "the run was closed");
            break;
        }
        const bool is_hurried = job->is_hurried;
        sync_unlock(self->sync);
        ckptd_error error;
        const ckptd_code code = cuda_paced_copy_step(paced, is_hurried, &error);
        sync_lock(self->sync);
        note_result(job, code, &error);
        sync_note_progress(self->sync);
    }
    cuda_paced_copy_free(paced);
}

static void run_job(device_waiter *self, device_job *job)
{
    if (job->copies.batch != NULL) {
        finish_batch(self, job);
    }
    if (job->copies.paced != NULL) {
        pace(self, job);
    }
    slot_release(job->target);
    job->target = NULL;
    if (job->sequence != 0) {
        self->on_done(self->context, job->sequence, &job->result);
    }
    sync_notify_progress(self->sync);
}

static void *run_jobs(void *argument)
{
    device_waiter *self = argument;
    sync_lock(self->sync);
    for (;;) {
        device_job *job = next_job(self);
        if (job != NULL) {
            run_job(self, job);
        } else if (self->sync->stopping) {
            break;
        } else {
            sync_sleep(self->sync);
        }
    }
    sync_unlock(self->sync);
    return NULL;
}

/* ---- The caller's thread ---- */

void device_waiter_init(device_waiter *self, handle_sync *sync, device_waiter_done *on_done,
                        void *context)
{
    *self = (device_waiter){.sync = sync, .on_done = on_done, .context = context};
}

ckptd_code device_waiter_start(device_waiter *self, ckptd_error *error)
{
    if (self->stager == NULL) {
        TRY(cuda_stager_create(&self->stager, error));
    }
    return library_thread_start(&self->thread, "ckptd-handover", run_jobs, self, error);
}

void device_waiter_free(device_waiter *self)
{
    assert(!self->thread.started && next_job(self) == NULL);
    cuda_stager_free(self->stager);
}

void device_waiter_submit(device_waiter *self, uint64_t sequence, device_copies copies,
                          slot *target)
{
    assert(sequence != 0);
    add_job(self, sequence, copies, target);
}

void device_waiter_hurry(device_waiter *self, uint64_t sequence)
{
    device_job *job = find_job(self, sequence);
    if (job != NULL) {
        job->is_hurried = true;
    }
}

void device_waiter_cancel(device_waiter *self, uint64_t sequence)
{
    device_job *job = find_job(self, sequence);
    if (job != NULL) {
        job->is_cancelled = true;
    }
}

static ckptd_code await_batch(device_waiter *self, ckptd_code started, cuda_batch *batch,
                              slot *target, waiter *wait, const char *awaited, ckptd_error *error)
{
    if (batch == NULL) {
        return started;
    }
    /* Only this thread adds jobs, so the result stays in its place. */
    const device_job *job = add_job(self, 0, (device_copies){.batch = batch}, target);
    while (job->target != NULL) {
        ckptd_error ended;
        if (waiter_pause(wait, awaited, &ended) == CKPTD_OK) {
            continue;
        }
        if (started != CKPTD_OK) {
            error_format_prefix(&ended, "%s; then", error->message);
        }
        *error = ended;
        return error_code(error);
    }
    if (started == CKPTD_OK && job->result.code != CKPTD_OK) {
        *error = job->result;
        return error_code(error);
    }
    return started;
}

ckptd_code device_waiter_await(device_waiter *self, ckptd_code started, cuda_batch *batch,
                               slot *target, waiter *wait, ckptd_error *error)
{
    const char *awaited =
        started == CKPTD_OK ? "the device to copy a window" : "the device's earlier copies";
    return await_batch(self, started, batch, target, wait, awaited, error);
}

ckptd_code device_waiter_await_streams(device_waiter *self, const copy_list *list, slot *target,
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
    sync_unlock(self->sync);
    cuda_batch *batch = NULL;
    const ckptd_code started = cuda_stage_start(self->stager, NULL, empty, count, &batch, error);
    free(empty);
    sync_lock(self->sync);
    waiter wait = waiter_begin(self->sync);
    return await_batch(self, started, batch, target, &wait,
                       "the work queued on the tensors' streams", error);
}

bool device_waiter_has_abandoned_copies(const device_waiter *self)
{
    for (size_t i = 0; i < COUNT_OF(self->jobs); i++) {
        if (self->jobs[i].target != NULL && self->jobs[i].sequence == 0) {
            return true;
        }
    }
    return false;
}

ckptd_code device_waiter_await_abandoned_copies(device_waiter *self, ckptd_error *error)
{
    waiter wait = waiter_begin(self->sync);
    while (device_waiter_has_abandoned_copies(self)) {
        TRY(waiter_pause(&wait, "the device's copies for a save that failed", error));
    }
    return CKPTD_OK;
}

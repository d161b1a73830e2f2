/* A call fences the save before it, checks its arguments and lays the tensors out. It
 * takes a slot, or the rest of one that holds stock files, encodes the request, and copies without
 * the lock. Then it enters the save in the ledger, which is when the save is accepted. A save from
 * the host waits until the daemon has it, one in windows for its outcome, and one that is still
 * copying does not wait.
 *
 * When something fails:
 * - Before the save is accepted. The ticket is 0, the slot goes back, and monitors are told. Device
 *   copies that were queued are awaited first, since they read the caller's tensors.
 * - After that. The ticket is set, and the save goes on whatever the call returns.
 * - An earlier save has failed. This one is accepted all the same, and then the call returns that
 *   failure, or warns of it if it has one of its own. */
#include "client/lib/session/save_call.h"

#include <assert.h>
#include <inttypes.h>

#include "client/lib/session/backpressure.h"
#include "client/lib/session/windowed_save.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/pages.h"

/* ---- Describing the save, without the lock ---- */

ckptd_code save_call_begin(save_call *self, ckptd *handle, request_op op, int64_t step,
                           ckptd_ticket *ticket, ckptd_error *error)
{
    if (ticket != NULL) {
        *ticket = 0;
    }
    TRY(handle_check(handle, error));
    const uint64_t now_ns = clock_ns();
    const handle_config *config = &handle->config;
    *self = (save_call){.handle = handle,
                        .ticket_out = ticket,
                        .called_ns = now_ns,
                        .began_ns = now_ns,
                        .request = {.op = op,
                                    .save = {.meta = {.epoch = handle->run.epoch.number,
                                                      .writer = handle->run.epoch.writer,
                                                      .step = step,
                                                      .time_ms = clock_wall_ms(),
                                                      .ranks = config->ranks},
                                             .codec = config->codec,
                                             .timeout_ms = config->timeout_ms}}};
    return CKPTD_OK;
}

ckptd_code save_call_fence_previous(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    sync_lock(&handle->sync);
    const uint64_t began_ns = clock_ns();
    const ckptd_code code = fence_deferred(&handle->fence, &handle->config.hooks, error);
    self->fence_ns = clock_ns() - began_ns;
    sync_unlock(&handle->sync);
    return code;
}

ckptd_code save_call_take_options(save_call *self, const ckptd_save_options *options,
                                  ckptd_error *error)
{
    const ckptd *handle = self->handle;
    save_meta *meta = &self->request.save.meta;
    if (options->began_ns != 0) {
        self->began_ns = size_min(self->began_ns, options->began_ns);
    }
    meta->retention = save_history_retention(&handle->history, &handle->config);
    meta->metrics = options->metrics;
    meta->metric_count = options->metric_count;
    meta->labels = options->labels;
    meta->label_count = options->label_count;
    meta->name = options->name;
    meta->second_name = options->second_name;
    meta->joins_folder = options->joins_folder != 0;
    TRY(meta_check(meta, error));
    /* What describes the whole save is rank 0's alone. */
    if (handle->config.rank != 0) {
        meta->metric_count = meta->label_count = 0;
        meta->retention = (retention_policy){0};
    }
    return CKPTD_OK;
}

static bool is_file(const save_call *self)
{
    return self->request.op == REQUEST_FILE;
}

static bool is_captured_file(const save_call *self)
{
    return is_file(self) && self->request.save.meta.is_capture;
}

static inner_path subject_of(const save_call *self)
{
    const pending_save named = {.file_path = (char *)self->subject,
                                .step = self->request.save.meta.step};
    return pending_save_describe(&named);
}

/* ---- Filling a slot ---- */

static bool is_in_windows(const pending_save *save)
{
    return save->window.state != WINDOW_UNUSED;
}

static uint64_t size_in_slot(const save_call *self)
{
    return self->layout.data_bytes + self->layout.resident_bytes;
}

/* Settles how the save uses the slot that it got. */
static ckptd_code fit_to_slot(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pending_save *save = self->save;
    const uint64_t slot_bytes = save->slot->size_bytes;
    self->data_offset = save->slot->shared_bytes;
    self->request.save.table_offset = self->data_offset + self->layout.data_bytes;
    if (size_in_slot(self) > slot_bytes) {
        const uint64_t resident_bytes = size_round_up(self->layout.resident_bytes, HUGE_PAGE_BYTES);
        if (slot_bytes < resident_bytes + MESSAGE_MIN_RING_BYTES) {
            return error_set(error, CKPTD_ERR_PROTOCOL, "the daemon granted too small a slot");
        }
        self->request.save.table_offset = slot_bytes - resident_bytes;
        save->window = stream_window_make(self->request.save.table_offset, self->layout.data_bytes);
    } else if (is_file(self)) {
        save->slot->shared_bytes += size_round_up(size_in_slot(self), LAYOUT_ALIGNMENT);
    }
    if (save->intent == INTENT_KEEP && (handle->pool.memory.slots == 1 || is_in_windows(save))) {
        pending_save_change_intent(save, INTENT_WRITE);
        if (!handle->history.warned_of_memory_only) {
            sync_warn(&handle->sync,
                      "%s: keeping a save in memory takes two slots, and there is not the memory "
                      "for them, so every save is written",
                      handle->config.run_path);
        }
        handle->history.warned_of_memory_only = true;
    }
    return CKPTD_OK;
}

static void note_place(save_call *self)
{
    const ckptd *handle = self->handle;
    const pending_save *save = self->save;
    save_request *asked = &self->request.save;
    asked->slot = slot_pool_index(&handle->pool, save->slot);
    asked->table_bytes = self->layout.table_bytes;
    asked->busy_waits = handle->report.totals.busy_waits;
    asked->memory_only = save->intent == INTENT_KEEP;
    asked->ring_bytes = save->window.ring_bytes;
    asked->data_bytes = save->window.data_bytes;
    asked->files = self->layout.files;
    asked->file_count = self->layout.file_count;
}

static ckptd_code encode_requests(save_call *self, ckptd_error *error)
{
    pending_save *save = self->save;
    save_request *asked = &self->request.save;
    save->sequence = asked->meta.sequence = self->handle->saves.last_sequence + 1;
    save->step = asked->meta.step;
    request_encode(&self->request, &save->message);
    if (asked->meta.ranks > 1 && self->request.op == REQUEST_SAVE) {
        const request_message await = {
            .op = REQUEST_AWAIT, .await = {.meta = asked->meta, .timeout_ms = asked->timeout_ms}};
        request_encode(&await, &save->await_message);
    }
    if (save->message.failed || save->await_message.failed) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static copy_range all_data(const save_call *self)
{
    return (copy_range){0, self->layout.data_bytes, self->save->slot->bytes + self->data_offset};
}

/* Without the lock. The data of a save in windows follows later. */
static ckptd_code copy_unlocked(save_call *self, ckptd_error *error)
{
    const ckptd *handle = self->handle;
    const slot *target = self->save->slot;
    if (!is_in_windows(self->save)) {
        cuda_stager *stager = handle->devices.stager;
        const copy_range all = all_data(self);
        TRY(layout_defer(&self->layout, &all, stager, target->pins, &self->copies.paced, error));
        TRY(layout_copy(&self->layout, &all, stager, target->pins, handle->config.copy_threads,
                        &self->copies.batch, error));
    }
    layout_write_resident(&self->layout, self->data_offset,
                          target->bytes + self->request.save.table_offset);
    return CKPTD_OK;
}

static ckptd_code fill_slot(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pending_save *save = self->save;
    if (save->slot->pins == NULL) {
        TRY(device_waiter_await_streams(&handle->devices, &self->layout.from_devices, save->slot,
                                        error));
    }
    TRY(fit_to_slot(self, error));
    note_place(self);
    TRY(encode_requests(self, error));

    sync_unlock(&handle->sync);
    const ckptd_code code = copy_unlocked(self, error);
    sync_lock(&handle->sync);
    if (code == CKPTD_OK) {
        return CKPTD_OK;
    }
    cuda_batch *queued = self->copies.batch;
    self->copies.batch = NULL;
    waiter wait = waiter_begin(&handle->sync);
    return device_waiter_await(&handle->devices, code, queued, save->slot, &wait, error);
}

/* ---- Accepting the save ---- */

static void warn_of_missing_metric(ckptd *handle, const save_meta *meta)
{
    const char *name = handle->config.retention.best_metric;
    if (name != NULL && !handle->history.warned_of_metric &&
        meta_find_metric(meta->metrics, meta->metric_count, name) == NULL) {
        sync_warn(&handle->sync,
                  "%s: keep_best goes by the metric '%s', and step %" PRId64
                  " is saved without it, so it cannot be kept as the best",
                  handle->config.run_path, name, meta->step);
        handle->history.warned_of_metric = true;
    }
}

static void adopt_lineage(ckptd *handle, const save_meta *meta)
{
    const epoch_head *head = &handle->run.epoch.head;
    if (handle->history.lineage == 0 && head->found && meta->lineage != head->lineage) {
        sync_warn(&handle->sync,
                  "%s is at step %" PRId64 ", and this job saves step %" PRId64
                  "%s without having restored. It starts a new lineage, which never prunes the "
                  "earlier checkpoints, but its own now count as the latest",
                  handle->config.run_path, head->step, meta->step,
                  meta->step > head->step ? ", with other tensors," : "");
    }
    handle->history.lineage = meta->lineage;
}

/* Enters the save in the ledger, and sees it to the daemon as far as the call has to. */
static ckptd_code accept_save(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pending_save *save = self->save;
    const bool in_windows = is_in_windows(save);
    const bool is_on_device = device_copies_exist(&self->copies);
    const bool awaits_fence =
        self->copies.paced != NULL || self->layout.deferred_on_host.all.count > 0;
    assert(!in_windows || !(is_on_device || awaits_fence));
    if (!is_file(self) && !save->is_given_up) {
        if (save->intent == INTENT_WRITE && handle->config.rank == 0) {
            warn_of_missing_metric(handle, &self->request.save.meta);
        }
        adopt_lineage(handle, &self->request.save.meta);
    }

    if (!in_windows && save->slot != NULL) {
        slot_pool_mark_newest(&handle->pool, save->slot);
    }
    if (awaits_fence) {
        assert(save->slot != NULL);
        const copy_range all = all_data(self);
        fence_defer(&handle->fence, save->sequence, &self->layout.deferred_on_host, &all);
    }
    if (is_on_device) {
        device_waiter_submit(&handle->devices, save->sequence, self->copies, save->slot);
    }
    self->ticket = save->sequence;
    self->save = NULL;
    self->copies = (device_copies){0};
    daemon_sync_submit(&handle->daemon, save, is_on_device, awaits_fence);

    if (in_windows) {
        return windowed_save_feed(handle, &self->layout, self->ticket, error);
    }
    if (self->supplier == NULL && self->wanted.size_bytes > 0) {
        slot_pool_expect(&handle->pool, &self->wanted, layout_first_device(&self->layout));
    }
    /* Files are sent in order, and the caller must not wait for an earlier one's device. */
    const bool follows_device = self->request.op != REQUEST_SAVE &&
                                ledger_find_if(&handle->saves, pending_save_is_on_device) != NULL;
    if (is_on_device || awaits_fence || follows_device || is_captured_file(self)) {
        return CKPTD_OK;
    }
    waiter wait = waiter_begin(&handle->sync);
    if (daemon_sync_await_sent(&handle->daemon, self->ticket, &wait, error) != CKPTD_OK) {
        return error_suffix(error, " (%s was accepted)", subject_of(self).text);
    }
    return CKPTD_OK;
}

/* `code` is what the call would return but for the earlier failure. */
static ckptd_code report_earlier(const save_call *self, ckptd_error *earlier, ckptd_code code,
                                 ckptd_error *error)
{
    ckptd *handle = self->handle;
    error_format_prefix(earlier, HOOKS_EARLIER_FAILURE);
    if (code != CKPTD_OK || handle->config.on_error == CKPTD_ERROR_WARN) {
        sync_warn(&handle->sync, "%s", earlier->message);
        return code;
    }
    *error = *earlier;
    if (!self->was_skipped) {
        error_format_suffix(error, " (%s was accepted)", subject_of(self).text);
    }
    return error_code(error);
}

static ckptd_code take_slot(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    if (is_file(self)) {
        self->save->slot = slot_pool_share(&handle->pool, size_in_slot(self));
    }
    if (self->save->slot == NULL) {
        TRY(backpressure_take_slot(handle, &self->wanted, layout_first_device(&self->layout),
                                   !is_captured_file(self), &self->save->slot, error));
    }
    self->was_skipped = self->save->slot == NULL;
    return self->was_skipped ? CKPTD_OK : fill_slot(self, error);
}

/* With the lock. */
static ckptd_code stage(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    TRY(sync_check_not_replaced(&handle->sync, error));
    TRY(ledger_make_room(&handle->saves, error));
    TRY(daemon_sync_ensure(&handle->daemon, 0, error));
    if (self->request.op != REQUEST_SAVE) {
        TRY(backpressure_await_room(handle, error));
    }
    TRY(self->request.op == REQUEST_COMMIT ? encode_requests(self, error) : take_slot(self, error));
    /* Copies that are under way must be seen to their end, so such a save fails later instead. */
    if (self->copies.batch == NULL) {
        TRY(sync_check_not_replaced(&handle->sync, error));
    }

    /* Only failures that were known before this save are reported by it, so that what the call
     * returns does not depend on how quick the daemon is. */
    ckptd_error earlier;
    const bool has_earlier = !is_captured_file(self) && !self->save->is_given_up &&
                             outcomes_report_all(&handle->saves.settled, &earlier) != CKPTD_OK;
    ckptd_code code = CKPTD_OK;
    if (!self->was_skipped) {
        code = accept_save(self, error);
    }
    if (has_earlier) {
        return report_earlier(self, &earlier, code, error);
    }
    return code;
}

/* With the lock. */
static void release_unaccepted_slot(const save_call *self)
{
    assert(self->copies.batch == NULL);
    if (self->save != NULL && self->save->slot != NULL) {
        slot_release(self->save->slot);
        sync_notify(&self->handle->sync);
    }
}

/* With the lock. `failure` is NULL unless the call failed before the save was accepted. */
static void report_call(const save_call *self, const ckptd_error *failure)
{
    ckptd *handle = self->handle;
    const int64_t step = self->request.save.meta.step;
    trainer_report *report = &handle->report;
    const uint64_t ended_ns = clock_ns() - self->fence_ns;
    if (is_captured_file(self)) {
        handle->capture.stall_ns += ended_ns - self->called_ns;
        return;
    }
    report->totals.last_stall_ns = ended_ns - self->called_ns;
    report->totals.total_stall_ns += report->totals.last_stall_ns;
    fence_count_save_stall(&handle->fence, self->ticket, ended_ns - self->began_ns);
    if (self->ticket != 0) {
        trainer_report_accepted(report, self->ticket, step);
    }
    /* One that was skipped only passes on an earlier save's failure. */
    if (failure != NULL && !self->was_skipped) {
        trainer_report_failure(report, handle->saves.last_sequence, step, failure);
    }
    daemon_sync_offer_report(&handle->daemon);
}

ckptd_code save_call_finish(save_call *self, ckptd_code described, ckptd_error *error)
{
    ckptd *handle = self->handle;
    ckptd_code code = described;
    if (code == CKPTD_OK) {
        sync_lock(&handle->sync);
        code = stage(self, error);
        release_unaccepted_slot(self);
        sync_unlock(&handle->sync);
    }
    cuda_paced_copy_free(self->copies.paced);
    pending_save_free(self->save);
    layout_free(&self->layout);
    if (self->ticket_out != NULL) {
        *self->ticket_out = self->ticket;
    }

    const bool was_refused = code != CKPTD_OK && self->ticket == 0;
    if (was_refused) {
        error_format_prefix(error, "%s was not saved", subject_of(self).text);
    }
    sync_lock(&handle->sync);
    report_call(self, was_refused ? error : NULL);
    sync_unlock_and_warn(&handle->sync);
    return code;
}

/* ckptd_save. A call fences the save before it, checks its arguments and lays the tensors out. It
 * takes a slot, encodes the request, and copies without the lock. Then it enters the save in the
 * ledger, which is when the save is accepted. A save from the host waits until the daemon has it,
 * one in windows for its outcome, and one that is still copying does not wait.
 *
 * When something fails:
 * - Before the save is accepted. The ticket is 0, the slot goes back, and monitors are told. Device
 *   copies that were queued are awaited first, since they read the caller's tensors.
 * - After that. The ticket is set, and the save goes on whatever the call returns.
 * - An earlier save has failed. This one is accepted all the same, and then the call returns that
 *   failure, or warns of it if it has one of its own. */
#include <assert.h>
#include <inttypes.h>

#include "client/lib/base/abi.h"
#include "client/lib/internal/internal.h"
#include "client/lib/session/backpressure.h"
#include "client/lib/session/windowed_save.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/pages.h"

/* One call of ckptd_save. */
typedef struct save_call {
    ckptd *handle;
    const save_supplier *supplier;
    uint64_t began_ns; /* the caller's own share included */
    uint64_t fence_ns; /* spent on the save before, whose stall it is */

    save_meta meta;
    save_layout layout;
    slot_request wanted;
    uint64_t table_offset;

    /* These are the call's until the save is accepted. */
    pending_save *save;
    device_copies copies;

    ckptd_ticket ticket; /* 0 until then */
    bool was_skipped;
} save_call;

/* ---- Describing the save, without the lock ---- */

static ckptd_code fence_previous(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    sync_lock(&handle->sync);
    const uint64_t began_ns = clock_ns();
    const ckptd_code code = fence_deferred(&handle->fence, &handle->config.hooks, error);
    self->fence_ns = clock_ns() - began_ns;
    sync_unlock(&handle->sync);
    return code;
}

static ckptd_code make_meta(save_call *self, int64_t step, uint64_t repeat,
                            const ckptd_save_options *options, ckptd_error *error)
{
    const ckptd *handle = self->handle;
    self->meta = (save_meta){
        .epoch = handle->run.epoch.number,
        .writer = handle->run.epoch.writer,
        .step = step,
        .time_ms = clock_wall_ms(),
        .ranks = handle->config.ranks,
        .repeat = repeat,
        .retention = save_history_retention(&handle->history, &handle->config),
        .metrics = options->metrics,
        .metric_count = options->metric_count,
        .labels = options->labels,
        .label_count = options->label_count,
        .name = options->name,
        .second_name = options->second_name,
        .joins_folder = options->joins_folder != 0,
    };
    TRY(meta_check(&self->meta, error));
    if (options->memory_only != 0 && options->label_count > 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "a save that stays in memory cannot have labels");
    }
    return CKPTD_OK;
}

/* What describes the whole save is rank 0's alone. */
static ckptd_code fit_to_rank(save_call *self, const ckptd_save_options *options,
                              ckptd_error *error)
{
    const handle_config *config = &self->handle->config;
    if (config->ranks > 1 && options->memory_only != 0) {
        return error_set(error, CKPTD_ERR_INVALID, "keeping a save in memory is for one rank only");
    }
    if (config->rank == 0) {
        return layout_add_files(&self->layout, options->files, options->file_count, error);
    }
    self->meta.metric_count = self->meta.label_count = 0;
    self->meta.retention = (retention_policy){0};
    return CKPTD_OK;
}

static ckptd_code describe(save_call *self, int64_t step, const ckptd_tensor *tensors, size_t count,
                           const ckptd_save_options *given, ckptd_error *error)
{
    ckptd *handle = self->handle;
    const uint32_t ranks = handle->config.ranks;
    /* A call counts even if it is refused here, since other ranks may have accepted theirs: the
     * next one, of a state that may have changed, must not be joined with those. */
    uint64_t repeat = 0;
    if (ranks > 1) {
        TRY(save_history_count_call(&handle->history, step, &repeat, error));
    }
    TRY(fence_previous(self, error));
    ckptd_save_options options;
    TRY(abi_import(&options, sizeof options, given, "ckptd_save_options", error));
    if (options.began_ns != 0) {
        self->began_ns = size_min(self->began_ns, options.began_ns);
    }
    TRY(make_meta(self, step, repeat, &options, error));
    TRY(layout_make(tensors, count, self->supplier == NULL, ranks, &self->layout, error));
    self->layout.supplier = self->supplier;
    self->meta.lineage =
        save_history_lineage_for(&handle->history, &handle->run.epoch.head, step,
                                 self->layout.table.tensors, self->layout.table.count);
    TRY(fit_to_rank(self, &options, error));
    TRY(layout_check(&self->layout, 0, &handle->devices, error));

    const bool memory_only = options.memory_only != 0;
    self->wanted = layout_slot_request(&self->layout, 0,
                                       memory_only ? MESSAGE_MAX_SLOTS : MESSAGE_USUAL_SLOTS);
    self->save = pending_save_create(memory_only ? INTENT_KEEP : INTENT_WRITE);
    if (self->save == NULL) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

/* ---- Filling a slot ---- */

static bool is_in_windows(const pending_save *save)
{
    return save->window.state != WINDOW_UNUSED;
}

/* Settles how the save uses the slot that it got. */
static ckptd_code fit_to_slot(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pending_save *save = self->save;
    const uint64_t slot_bytes = save->slot->size_bytes;
    self->table_offset = self->layout.data_bytes;
    if (self->wanted.size_bytes > slot_bytes) {
        const uint64_t resident_bytes = size_round_up(self->layout.resident_bytes, HUGE_PAGE_BYTES);
        if (slot_bytes < resident_bytes + MESSAGE_MIN_RING_BYTES) {
            return error_set(error, CKPTD_ERR_PROTOCOL, "the daemon granted too small a slot");
        }
        self->table_offset = slot_bytes - resident_bytes;
        save->window = stream_window_make(self->table_offset, self->layout.data_bytes);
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

static ckptd_code encode_requests(const save_call *self, ckptd_error *error)
{
    const ckptd *handle = self->handle;
    const handle_config *config = &handle->config;
    pending_save *save = self->save;
    const request_message request = {.op = REQUEST_SAVE,
                                     .save = {.meta = self->meta,
                                              .codec = config->codec,
                                              .slot = slot_pool_index(&handle->pool, save->slot),
                                              .table_offset = self->table_offset,
                                              .table_bytes = self->layout.table_bytes,
                                              .busy_waits = handle->report.totals.busy_waits,
                                              .memory_only = save->intent == INTENT_KEEP,
                                              .ring_bytes = save->window.ring_bytes,
                                              .data_bytes = save->window.data_bytes,
                                              .files = self->layout.files,
                                              .file_count = self->layout.file_count,
                                              .timeout_ms = config->timeout_ms}};
    request_encode(&request, &save->message);
    if (config->ranks > 1) {
        const request_message await = {
            .op = REQUEST_AWAIT, .await = {.meta = self->meta, .timeout_ms = config->timeout_ms}};
        request_encode(&await, &save->await_message);
    }
    if (save->message.failed || save->await_message.failed) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static copy_range all_data(const save_call *self)
{
    return (copy_range){0, self->layout.data_bytes, self->save->slot->bytes};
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
    layout_write_resident(&self->layout, target->bytes + self->table_offset);
    return CKPTD_OK;
}

static ckptd_code fill_slot(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pending_save *save = self->save;
    save->sequence = self->meta.sequence = handle->saves.last_sequence + 1;
    save->step = self->meta.step;
    if (save->slot->pins == NULL) {
        TRY(device_waiter_await_streams(&handle->devices, &self->layout.from_devices, save->slot,
                                        error));
    }
    TRY(fit_to_slot(self, error));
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
    if (save->intent == INTENT_WRITE && handle->config.rank == 0) {
        warn_of_missing_metric(handle, &self->meta);
    }
    adopt_lineage(handle, &self->meta);

    if (!in_windows) {
        slot_pool_mark_newest(&handle->pool, save->slot);
    }
    if (awaits_fence) {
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
    if (self->supplier == NULL) {
        slot_pool_expect(&handle->pool, &self->wanted, layout_first_device(&self->layout));
    }
    if (is_on_device || awaits_fence) {
        return CKPTD_OK;
    }
    waiter wait = waiter_begin(&handle->sync);
    if (daemon_sync_await_sent(&handle->daemon, self->ticket, &wait, error) != CKPTD_OK) {
        return error_suffix(error, " (step %" PRId64 " was accepted)", self->meta.step);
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
        error_format_suffix(error, " (step %" PRId64 " was accepted)", self->meta.step);
    }
    return error_code(error);
}

/* With the lock. */
static ckptd_code stage(save_call *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    TRY(sync_check_not_replaced(&handle->sync, error));
    TRY(ledger_make_room(&handle->saves, error));
    TRY(daemon_sync_ensure(&handle->daemon, 0, error));
    TRY(backpressure_take_slot(handle, &self->wanted, layout_first_device(&self->layout),
                               &self->save->slot, error));
    self->was_skipped = self->save->slot == NULL;
    if (!self->was_skipped) {
        TRY(fill_slot(self, error));
    }
    /* Copies that are under way must be seen to their end, so such a save fails later instead. */
    if (self->copies.batch == NULL) {
        TRY(sync_check_not_replaced(&handle->sync, error));
    }

    /* Only failures that were known before this save are reported by it, so that what the call
     * returns does not depend on how quick the daemon is. */
    ckptd_error earlier;
    const bool has_earlier = outcomes_report_all(&handle->saves.settled, &earlier) != CKPTD_OK;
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
static void report_call(const save_call *self, int64_t step, uint64_t call_began_ns,
                        const ckptd_error *failure)
{
    ckptd *handle = self->handle;
    trainer_report *report = &handle->report;
    const uint64_t ended_ns = clock_ns() - self->fence_ns;
    report->totals.last_stall_ns = ended_ns - call_began_ns;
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

ckptd_code save_supplied(ckptd *handle, int64_t step, const ckptd_tensor *tensors, size_t count,
                         const ckptd_save_options *options, const save_supplier *supplier,
                         ckptd_ticket *ticket, ckptd_error *error)
{
    if (ticket != NULL) {
        *ticket = 0;
    }
    TRY(handle_check(handle, error));
    const uint64_t began_ns = clock_ns();
    save_call self = {.handle = handle, .supplier = supplier, .began_ns = began_ns};
    ckptd_code code = describe(&self, step, tensors, count, options, error);
    if (code == CKPTD_OK) {
        sync_lock(&handle->sync);
        code = stage(&self, error);
        release_unaccepted_slot(&self);
        sync_unlock(&handle->sync);
    }
    cuda_paced_copy_free(self.copies.paced);
    pending_save_free(self.save);
    layout_free(&self.layout);
    if (ticket != NULL) {
        *ticket = self.ticket;
    }

    const bool was_refused = code != CKPTD_OK && self.ticket == 0;
    if (was_refused) {
        error_format_prefix(error, "step %" PRId64 " was not saved", step);
    }
    sync_lock(&handle->sync);
    report_call(&self, step, began_ns, was_refused ? error : NULL);
    sync_unlock_and_warn(&handle->sync);
    return code;
}

ckptd_code ckptd_save(ckptd *handle, int64_t step, const ckptd_tensor *tensors, size_t count,
                      const ckptd_save_options *options, ckptd_ticket *ticket, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    return save_supplied(handle, step, tensors, count, options, NULL, ticket, error);
}

/* ckptd_prepare and ckptd_save. */
#include "client/lib/internal/internal.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client/lib/api/fence.h"
#include "client/lib/base/abi.h"
#include "client/lib/staging/device_waiter.h"
#include "client/lib/staging/layout.h"
#include "client/lib/staging/streaming.h"
#include "common/reader/reader.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/pages.h"

/* More than any machine has, and too little to overflow. */
#define MAX_STATE_BYTES (UINT64_C(1) << 45)

static int first_device(const plan *made)
{
    return made->from_devices.all.count > 0 ? made->from_devices.all.items[0].copy.device
                                            : SLOT_POOL_NO_DEVICE;
}

static need need_of(const plan *made, uint64_t extra_bytes, bool memory_only)
{
    return (need){made->data_bytes + made->resident_bytes + extra_bytes, made->resident_bytes,
                  memory_only ? MESSAGE_MAX_SLOTS : MESSAGE_USUAL_SLOTS};
}

static ckptd_code check_plan(ckptd *handle, const plan *made, uint64_t extra_bytes,
                             ckptd_error *error)
{
    if (!size_fits(made->data_bytes, extra_bytes, MAX_STATE_BYTES)) {
        return error_set(error, CKPTD_ERR_LIMIT, "one rank's state is over 32 TiB");
    }
    if (made->from_devices.all.count == 0) {
        return CKPTD_OK;
    }
    if (device_waiter_start(handle, error) != CKPTD_OK) {
        return error_prefix(error, "tensor '%s'", made->from_devices.all.items[0].copy.name);
    }
    return layout_check_devices(made, handle->stager, error);
}

ckptd_code ckptd_prepare(ckptd *handle, const ckptd_tensor *tensors, size_t count,
                         uint64_t extra_bytes, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    plan made;
    ckptd_code code = layout_make(tensors, count, false, handle->ranks, &made, error);
    if (code == CKPTD_OK) {
        code = check_plan(handle, &made, extra_bytes, error);
    }
    if (code == CKPTD_OK) {
        pthread_mutex_lock(&handle->mutex);
        const need wanted = need_of(&made, extra_bytes, false);
        code = handle_check_current(handle, error);
        code = code == CKPTD_OK ? connection_ensure(handle, 0, error) : code;
        code = code == CKPTD_OK ? slot_pool_prepare(handle, &wanted, first_device(&made), error)
                                : code;
        handle_unlock(handle);
    }
    layout_free(&made);
    return code;
}

/* A job that restored nothing, and saves a step that the run has passed already, has probably been
 * launched afresh by mistake. Its saves must not push the earlier job's out. */
static uint64_t choose_lineage(const ckptd *handle, int64_t step)
{
    const catalog_head *tip = &handle->era.head;
    if (handle->lineage != 0) {
        return handle->lineage;
    }
    return tip->found && step > tip->item.step ? tip->lineage : tip->next_commit;
}

static void adopt_lineage(ckptd *handle, const save_meta *meta)
{
    const catalog_head *tip = &handle->era.head;
    if (handle->lineage == 0 && tip->found && meta->lineage != tip->lineage) {
        handle_warn(handle,
                    "%s is at step %" PRId64 ", and this job saves step %" PRId64
                    " without having restored. It starts a new lineage, which never prunes the "
                    "earlier checkpoints, but its own now count as the latest",
                    handle->run.path, tip->item.step, meta->step);
    }
    handle->lineage = meta->lineage;
}

/* One call of ckptd_save. */
typedef struct attempt {
    ckptd *handle;
    const save_supplier *supplier;
    plan made;
    save_meta meta;
    need wanted;
    pending *save; /* until it is accepted */
    uint64_t table_offset;
    ckptd_ticket ticket;
    bool was_skipped;
    uint64_t began_ns; /* the caller's own share included */
    uint64_t fence_ns; /* spent on the save before, whose stall it is */
} attempt;

static void compose(const attempt *self)
{
    const ckptd *handle = self->handle;
    pending *save = self->save;
    json_out out = message_request("save");
    meta_write(&self->meta, &out, out.root);
    json_add_text(&out, out.root, "codec", message_codec_name(handle->codec));
    /* Any restore counts, since it may be another rank that finds this one's pack damaged. */
    json_add_count(&out, out.root, "doubts", handle->restores_begun + reader_faults_met());
    json_add_count(&out, out.root, "slot", (uint64_t)(save->place - handle->keeper.slots));
    json_add_count(&out, out.root, "table_offset", self->table_offset);
    json_add_count(&out, out.root, "table_bytes", self->made.table_bytes);
    json_add_count(&out, out.root, "busy_waits", handle->stats.busy_waits);
    json_add_flag(&out, out.root, "memory_only", save->memory_only);
    if (save->ring.ring_bytes > 0) {
        json_add_count(&out, out.root, "ring_bytes", save->ring.ring_bytes);
        json_add_count(&out, out.root, "data_bytes", save->ring.data_bytes);
    }
    cJSON *files = json_add_array(&out, out.root, "files");
    for (size_t i = 0; i < self->made.file_count; i++) {
        cJSON *item = json_add_object(&out, files, NULL);
        json_add_text(&out, item, "name", self->made.files[i].name);
        json_add_count(&out, item, "size", self->made.files[i].size_bytes);
    }
    json_add_count(&out, out.root, "timeout_ms", handle->timeout_ms);
    json_end(&out, &save->message);
    if (handle->ranks > 1) {
        out = message_request("await");
        meta_write(&self->meta, &out, out.root);
        json_add_count(&out, out.root, "timeout_ms", handle->timeout_ms);
        json_end(&out, &save->await_message);
    }
}

/* Settles how the save uses the slot that it got. */
static ckptd_code fit(attempt *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pending *save = self->save;
    const uint64_t slot_bytes = save->place->size_bytes;
    self->table_offset = self->made.data_bytes;
    if (self->wanted.size_bytes > slot_bytes) {
        const uint64_t resident_bytes = size_round_up(self->made.resident_bytes, HUGE_PAGE_BYTES);
        if (slot_bytes < resident_bytes + MESSAGE_MIN_RING_BYTES) {
            return error_set(error, CKPTD_ERR_PROTOCOL, "the daemon granted too small a slot");
        }
        self->table_offset = slot_bytes - resident_bytes;
        save->ring = (window){
            .ring_bytes = self->table_offset, .data_bytes = self->made.data_bytes, .is_fed = true};
    }
    if (save->memory_only && (handle->memory.slots == 1 || save->ring.ring_bytes > 0)) {
        save->memory_only = false;
        if (!handle->warned_of_memory_only) {
            handle_warn(handle,
                        "%s: keeping a save in memory takes two slots, and there is not the memory "
                        "for them, so every save is written",
                        handle->run.path);
        }
        handle->warned_of_memory_only = true;
    }
    return CKPTD_OK;
}

/* Takes a slot, and writes the message that will announce it. */
static ckptd_code begin(attempt *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pending *save = self->save;
    TRY(handle_check_current(handle, error));
    TRY(ledger_make_room(&handle->saves, error));
    TRY(connection_ensure(handle, 0, error));
    TRY(slot_pool_take(handle, &self->wanted, first_device(&self->made), &save->place, error));
    if (save->place == NULL) {
        self->was_skipped = true;
        return CKPTD_OK;
    }
    save->sequence = self->meta.sequence = handle->saves.last_sequence + 1;
    save->step = self->meta.step;
    if (save->place->pins == NULL) {
        TRY(device_waiter_await_streams(handle, &self->made.from_devices, save->place, error));
    }
    TRY(fit(self, error));
    compose(self);
    return save->message.failed || save->await_message.failed ? error_no_memory(error) : CKPTD_OK;
}

static copy_range all_data(const attempt *self)
{
    return (copy_range){0, self->made.data_bytes, self->save->place->bytes};
}

/* Without the mutex. The data of a save in windows follows later. */
static ckptd_code copy(attempt *self, ckptd_error *error)
{
    const ckptd *handle = self->handle;
    pending *save = self->save;
    const slot *place = save->place;
    if (save->ring.ring_bytes == 0) {
        const copy_range all = all_data(self);
        TRY(layout_defer(&self->made, &all, handle->stager, place->pins, &save->pacer, error));
        TRY(layout_copy(&self->made, &all, handle->stager, place->pins, handle->threads,
                        &save->copies, error));
    }
    layout_write_resident(&self->made, place->bytes + self->table_offset);
    save->awaits_fence = save->pacer != NULL || self->made.later_from_host.all.count > 0;
    save->stage = save->copies != NULL || save->awaits_fence ? PENDING_COPYING : PENDING_READY;
    return CKPTD_OK;
}

static void defer(attempt *self)
{
    deferral *own = &self->handle->deferred;
    const copy_range all = all_data(self);
    own->sequence = self->save->sequence;
    own->stall_ns = 0;
    background_copier_start(&own->host, &self->made.later_from_host, &all, self->handle->threads);
}

static void check_best_metric(ckptd *handle, const save_meta *meta)
{
    const char *name = handle->retention.best_metric;
    if (name != NULL && !handle->warned_of_metric &&
        meta_find_metric(meta->metrics, meta->metric_count, name) == NULL) {
        handle_warn(handle,
                    "%s: keep_best goes by the metric '%s', and step %" PRId64
                    " is saved without it, so it cannot be kept as the best",
                    handle->run.path, name, meta->step);
        handle->warned_of_metric = true;
    }
}

/* Enters the save in the ledger, and sees it to the daemon as far as the call has to. */
static ckptd_code accept_save(attempt *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pending *save = self->save;
    const bool in_windows = save->ring.ring_bytes > 0;
    const bool on_host = save->stage == PENDING_READY;
    if (!in_windows) {
        save->place->held = (slot_contents){.age = ++handle->keeper.newest_age};
    }
    if (handle->ranks > 1) {
        handle->steps_below = size_max(handle->steps_below, (uint64_t)save->step + 1);
    }
    if (!save->memory_only && handle->rank == 0) {
        check_best_metric(handle, &self->meta);
    }
    adopt_lineage(handle, &self->meta);
    if (save->awaits_fence) {
        defer(self);
    }
    self->ticket = save->sequence;
    self->save = NULL;
    ledger_accept(handle, save);
    connection_wake(handle);
    if (in_windows) {
        return streaming_feed(handle, &self->made, self->ticket, error);
    }
    if (self->supplier == NULL) {
        slot_pool_expect(handle, &self->wanted, first_device(&self->made));
    }
    waiter wait = handle_waiter(handle);
    return !on_host || fence_await_sent(handle, self->ticket, &wait, error) == CKPTD_OK
               ? CKPTD_OK
               : error_suffix(error, " (step %" PRId64 " was accepted)", self->meta.step);
}

/* Only failures that were known before this save are reported by it, so that what the call returns
 * does not depend on how quick the daemon is. */
static ckptd_code conclude(attempt *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    /* Copies that are under way must be seen to their end, so such a save fails later instead. */
    if (self->save->copies == NULL) {
        TRY(handle_check_current(handle, error));
    }
    ckptd_error earlier;
    earlier.code = ledger_report_all(&handle->saves, &earlier);
    const ckptd_code code = self->was_skipped ? CKPTD_OK : accept_save(self, error);
    if (earlier.code == CKPTD_OK) {
        return code;
    }
    error_format_prefix(&earlier, HOOKS_EARLIER_FAILURE);
    if (code != CKPTD_OK || handle->on_error == CKPTD_ERROR_WARN) {
        handle_warn(handle, "%s", earlier.message);
        return code;
    }
    *error = earlier;
    return self->was_skipped
               ? earlier.code
               : error_suffix(error, " (step %" PRId64 " was accepted)", self->meta.step);
}

static ckptd_code stage(attempt *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pthread_mutex_lock(&handle->mutex);
    ckptd_code code = begin(self, error);
    if (code == CKPTD_OK && !self->was_skipped) {
        pthread_mutex_unlock(&handle->mutex);
        code = copy(self, error);
        pthread_mutex_lock(&handle->mutex);
        if (code != CKPTD_OK) {
            waiter wait = handle_waiter(handle);
            code = device_waiter_await(handle, code, self->save->copies, self->save->place, &wait,
                                       error);
        }
    }
    if (code == CKPTD_OK) {
        code = conclude(self, error);
    }
    if (self->save != NULL && self->save->place != NULL) {
        slot_pool_give_back(handle, self->save->place);
    }
    pthread_mutex_unlock(&handle->mutex);
    return code;
}

static uint64_t count_repeats(const ckptd *handle, int64_t step)
{
    uint64_t count = 0;
    for (size_t i = 0; i < handle->saved_steps.count; i++) {
        count += handle->saved_steps.items[i] == step;
    }
    return count;
}

/* What describes the whole save is rank 0's alone. */
static ckptd_code fit_to_rank(attempt *self, const ckptd_save_options *options, ckptd_error *error)
{
    ckptd *handle = self->handle;
    if (handle->ranks > 1 && options->memory_only != 0) {
        return error_set(error, CKPTD_ERR_INVALID, "keeping a save in memory is for one rank only");
    }
    if (handle->rank != 0) {
        self->meta.metric_count = self->meta.label_count = 0;
        self->meta.retention = (retention_policy){0};
    } else {
        TRY(layout_add_files(&self->made, options->files, options->file_count, error));
    }
    return CKPTD_OK;
}

static ckptd_code fence_previous(attempt *self, ckptd_error *error)
{
    ckptd *handle = self->handle;
    pthread_mutex_lock(&handle->mutex);
    const uint64_t began_ns = clock_ns();
    const ckptd_code code = fence_deferred(handle, &handle->hooks, error);
    self->fence_ns = clock_ns() - began_ns;
    pthread_mutex_unlock(&handle->mutex);
    return code;
}

static ckptd_code describe(attempt *self, int64_t step, const ckptd_tensor *tensors, size_t count,
                           const ckptd_save_options *given, ckptd_error *error)
{
    ckptd *handle = self->handle;
    /* A call counts even if it is refused here, since other ranks may have accepted theirs: the
     * next one, of a state that may have changed, must not be joined with those. */
    const uint64_t repeat = count_repeats(handle, step);
    if (handle->ranks > 1 && !array_push(&handle->saved_steps, step)) {
        return error_no_memory(error);
    }
    TRY(fence_previous(self, error));
    ckptd_save_options options;
    TRY(abi_import(&options, sizeof options, given, "ckptd_save_options", error));
    if (options.began_ns != 0) {
        self->began_ns = size_min(self->began_ns, options.began_ns);
    }
    self->meta = (save_meta){
        .epoch = handle->era.number,
        .writer = handle->era.writer,
        .lineage = choose_lineage(handle, step),
        .step = step,
        .time_ms = clock_wall_ms(),
        .ranks = handle->ranks,
        .repeat = repeat,
        .retention = handle->retention,
        .metrics = options.metrics,
        .metric_count = options.metric_count,
        .labels = options.labels,
        .label_count = options.label_count,
    };
    TRY(meta_check(&self->meta, error));
    if (options.memory_only != 0 && options.label_count > 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "a save that stays in memory cannot have labels");
    }
    TRY(layout_make(tensors, count, self->supplier == NULL, handle->ranks, &self->made, error));
    self->made.supplier = self->supplier;
    TRY(fit_to_rank(self, &options, error));
    TRY(check_plan(handle, &self->made, 0, error));
    self->wanted = need_of(&self->made, 0, options.memory_only != 0);
    self->save = calloc(1, sizeof *self->save);
    if (self->save == NULL) {
        return error_no_memory(error);
    }
    self->save->memory_only = options.memory_only != 0;
    return CKPTD_OK;
}

static void count_stall(const attempt *self, uint64_t call_began_ns)
{
    ckptd *handle = self->handle;
    const uint64_t ended_ns = clock_ns() - self->fence_ns;
    handle->stats.last_stall_ns = ended_ns - call_began_ns;
    handle->stats.total_stall_ns += handle->stats.last_stall_ns;
    if (self->ticket != 0 && self->ticket == handle->deferred.sequence) {
        handle->deferred.stall_ns += ended_ns - self->began_ns;
    } else {
        trainer_report_stall(handle, ended_ns - self->began_ns);
    }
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
    attempt self = {.handle = handle, .supplier = supplier, .began_ns = began_ns};
    ckptd_code code = describe(&self, step, tensors, count, options, error);
    if (code == CKPTD_OK) {
        code = stage(&self, error);
    }
    pending_free(self.save);
    layout_free(&self.made);
    if (ticket != NULL) {
        *ticket = self.ticket;
    }

    pthread_mutex_lock(&handle->mutex);
    count_stall(&self, began_ns);
    if (code != CKPTD_OK && self.ticket == 0) {
        code = error_prefix(error, "step %" PRId64 " was not saved", step);
        /* One that was skipped only passes on an earlier save's failure. */
        if (!self.was_skipped) {
            trainer_report_failure(handle, handle->saves.last_sequence, step, error);
        }
    }
    if (self.ticket != 0) {
        trainer_report_accepted(handle, self.ticket, step);
    }
    handle_unlock(handle);
    return code;
}

ckptd_code ckptd_save(ckptd *handle, int64_t step, const ckptd_tensor *tensors, size_t count,
                      const ckptd_save_options *options, ckptd_ticket *ticket, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    return save_supplied(handle, step, tensors, count, options, NULL, ticket, error);
}

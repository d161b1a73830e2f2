/* ckptd_prepare and ckptd_save. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/lib/handover.h"
#include "client/lib/plan.h"
#include "client/lib/sized.h"
#include "proto/base/clock.h"
#include "proto/base/hooks.h"

/* More than any machine has, and too little to overflow. */
#define MAX_STATE_BYTES (UINT64_C(1) << 45)

static int first_device(const plan *made)
{
    return made->device_copies.count > 0 ? made->device_copies.items[0].device : KEEPER_NO_DEVICE;
}

static ckptd_code check_plan(ckptd *handle, const plan *made, uint64_t extra_bytes,
                             ckptd_error *error)
{
    if (!size_fits(plan_slot_bytes(made), extra_bytes, MAX_STATE_BYTES)) {
        return error_set(error, CKPTD_ERR_LIMIT, "one rank's state is over 32 TiB");
    }
    if (made->device_copies.count == 0) {
        return CKPTD_OK;
    }
    if (handover_start(handle, error) != CKPTD_OK) {
        return error_prefix(error, "tensor '%s'", made->device_copies.items[0].name);
    }
    return cuda_stage_check(handle->stager, made->device_copies.items, made->device_copies.count,
                            error);
}

ckptd_code ckptd_prepare(ckptd *handle, const ckptd_tensor *tensors, size_t count,
                         uint64_t extra_bytes, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check(handle, error));
    plan made;
    ckptd_code code = plan_make(tensors, count, false, &made, error);
    if (code == CKPTD_OK) {
        code = check_plan(handle, &made, extra_bytes, error);
    }
    if (code == CKPTD_OK) {
        pthread_mutex_lock(&handle->mutex);
        code = link_ensure(handle, 0, error);
        if (code == CKPTD_OK) {
            code = keeper_prepare(handle, plan_slot_bytes(&made) + extra_bytes, first_device(&made),
                                  error);
        }
        handle_unlock(handle);
    }
    plan_free(&made);
    return code;
}

/* A job that restored nothing, and saves a step that the run has passed already, has probably been
 * launched afresh by mistake. Its saves must not push the earlier job's out. */
static uint64_t choose_lineage(const ckptd *handle, int64_t step)
{
    const catalog_tip *tip = &handle->era.tip;
    if (handle->lineage != 0) {
        return handle->lineage;
    }
    return tip->found && step > tip->item.step ? tip->lineage : tip->next_commit;
}

static void adopt_lineage(ckptd *handle, const save_meta *meta)
{
    const catalog_tip *tip = &handle->era.tip;
    if (handle->lineage == 0 && tip->found && meta->lineage != tip->lineage) {
        handle_warn(handle,
                    "%s is at step %" PRId64 ", and this job saves step %" PRId64
                    " without having restored. It starts a new lineage, which never prunes the "
                    "earlier checkpoints, but its own now count as the latest",
                    handle->run.path, tip->item.step, meta->step);
    }
    handle->lineage = meta->lineage;
}

/* Takes a slot, and writes the message that will announce it. */
static ckptd_code begin(ckptd *handle, const plan *made, save_meta *meta, pending *save,
                        ckptd_error *error)
{
    TRY(ledger_make_room(&handle->saves, error));
    TRY(link_ensure(handle, 0, error));
    TRY(keeper_take(handle, plan_slot_bytes(made), first_device(made), &save->place, error));
    save->sequence = meta->sequence = handle->saves.last_sequence + 1;
    save->step = meta->step;

    json_out out = message_request("save");
    meta_write(meta, &out, out.root);
    json_add_text(&out, out.root, "codec", message_codec_name(handle->codec));
    json_add_count(&out, out.root, "slot", (uint64_t)(save->place - handle->keeper.slots));
    json_add_count(&out, out.root, "table_offset", made->table_offset);
    json_add_count(&out, out.root, "table_bytes", made->table_bytes);
    json_add_count(&out, out.root, "busy_waits", handle->stats.busy_waits);
    json_end(&out, &save->message);
    return save->message.failed ? error_no_memory(error) : CKPTD_OK;
}

/* The device copies are queued first, so that they run while the host's are made. */
static ckptd_code copy(ckptd *handle, plan *made, pending *save, ckptd_error *error)
{
    save->stage = PENDING_READY;
    if (made->device_copies.count > 0) {
        plan_aim(made, save->place->bytes);
        TRY(cuda_stage_start(handle->stager, save->place->pins, made->device_copies.items,
                             made->device_copies.count, &save->copies, error));
        save->stage = PENDING_COPYING;
    }
    plan_copy_host(made, save->place->bytes, handle->threads);
    return CKPTD_OK;
}

static ckptd_code await_sent(ckptd *handle, uint64_t sequence, ckptd_error *error)
{
    const uint64_t failures = handle->link.failures;
    waiter wait = handle_waiter(handle);
    for (bool counted = false; ledger_state(&handle->saves, sequence) == CKPTD_ACCEPTED;) {
        if (!counted && handle->link.talk.mute && clock_ms() - wait.began_ms >= HOOKS_POLL_MS) {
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
            break;
        }
        TRY(handle_pause(handle, &wait, "the daemon to take the save", error));
    }
    return CKPTD_OK;
}

/* Takes ownership of the save. Only failures that were known before it are reported here, so that
 * what this call returns does not depend on how quick the daemon is. */
static ckptd_code accept_save(ckptd *handle, const save_meta *meta, pending *save,
                              ckptd_error *error)
{
    const bool on_host = save->stage == PENDING_READY;
    ckptd_code code = ledger_report_all(&handle->saves, error);
    if (code != CKPTD_OK) {
        error_format_prefix(error, "an earlier save failed");
    }
    adopt_lineage(handle, meta);
    ledger_accept(handle, save);
    link_wake(handle);
    ckptd_error late;
    if (on_host && await_sent(handle, meta->sequence, &late) != CKPTD_OK && code == CKPTD_OK) {
        *error = late;
        code = late.code;
    }
    keeper_expect(handle, 0, KEEPER_NO_DEVICE);
    return code == CKPTD_OK ? CKPTD_OK
                            : error_suffix(error, " (step %" PRId64 " was accepted)", meta->step);
}

static ckptd_code stage(ckptd *handle, plan *made, save_meta *meta, ckptd_ticket *ticket,
                        ckptd_error *error)
{
    pending *save = calloc(1, sizeof *save);
    if (save == NULL) {
        return error_no_memory(error);
    }
    pthread_mutex_lock(&handle->mutex);
    ckptd_code code = begin(handle, made, meta, save, error);
    pthread_mutex_unlock(&handle->mutex);
    if (code == CKPTD_OK) {
        code = copy(handle, made, save, error);
    }
    pthread_mutex_lock(&handle->mutex);
    if (code == CKPTD_OK) {
        *ticket = meta->sequence;
        code = accept_save(handle, meta, save, error);
    } else {
        if (save->place != NULL) {
            keeper_give_back(handle, save->place);
        }
        pending_free(save);
    }
    pthread_mutex_unlock(&handle->mutex);
    return code;
}

static ckptd_code describe(const ckptd *handle, int64_t step, const ckptd_save_options *given,
                           save_meta *meta, ckptd_error *error)
{
    ckptd_save_options options;
    TRY(sized_import(&options, sizeof options, given, "ckptd_save_options", error));
    *meta = (save_meta){
        .epoch = handle->era.number,
        .writer = handle->writer,
        .lineage = choose_lineage(handle, step),
        .step = step,
        .time_ms = clock_wall_ms(),
        .ranks = 1,
        .retention = handle->retention,
        .metrics = options.metrics,
        .metric_count = options.metric_count,
    };
    return meta_check(meta, error);
}

ckptd_code ckptd_save(ckptd *handle, int64_t step, const ckptd_tensor *tensors, size_t count,
                      const ckptd_save_options *options, ckptd_ticket *ticket, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    ckptd_ticket spare_ticket = 0;
    ticket = ticket != NULL ? ticket : &spare_ticket;
    *ticket = 0;
    TRY(handle_check(handle, error));
    const uint64_t began_ns = clock_ns();

    save_meta meta;
    TRY(describe(handle, step, options, &meta, error));
    plan made;
    ckptd_code code = plan_make(tensors, count, true, &made, error);
    if (code == CKPTD_OK) {
        code = check_plan(handle, &made, 0, error);
    }
    if (code == CKPTD_OK) {
        code = stage(handle, &made, &meta, ticket, error);
    }
    plan_free(&made);

    pthread_mutex_lock(&handle->mutex);
    handle->stats.last_stall_ns = clock_ns() - began_ns;
    handle->stats.total_stall_ns += handle->stats.last_stall_ns;
    handle_unlock(handle);
    return code == CKPTD_OK || *ticket != 0
               ? code
               : error_prefix(error, "step %" PRId64 " was not saved", step);
}

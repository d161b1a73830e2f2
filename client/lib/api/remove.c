/* ckptd_remove. A removal takes a sequence as a save does, and queues behind the saves. */
#include "client/lib/base/abi.h"
#include "client/lib/session/backpressure.h"

static ckptd_code check_removal(const ckptd_removal *asked, ckptd_error *error)
{
    if (asked->releases != 0 && asked->label == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "`releases` needs a name in `label`");
    }
    TRY(meta_check_policy(
        &(retention_policy){.keep_last = asked->keep_last, .keep_every = asked->keep_every},
        error));
    if (asked->label != NULL) {
        return meta_check_label(asked->label, error);
    }
    const save_meta step_only = {.step = asked->step};
    return meta_check(&step_only, error);
}

static void encode_request(const ckptd *handle, const ckptd_removal *asked, pending_save *removal)
{
    const pending_save *oldest = ledger_oldest(&handle->saves);
    request_message request = {
        .op = REQUEST_REMOVE,
        .remove = {.sequence = removal->sequence,
                   .needs_from = oldest != NULL ? oldest->sequence : removal->sequence,
                   .lineage =
                       save_history_lineage_so_far(&handle->history, &handle->run.epoch.head),
                   .retention = save_history_retention(&handle->history, &handle->config),
                   .label = asked->label,
                   .with_checkpoint = asked->with_checkpoint != 0,
                   .displaced = asked->displaced != 0,
                   .releases = asked->releases != 0,
                   .step = asked->step}};
    if (request.remove.releases) {
        /* A job that has neither saved nor restored has no lineage to prune. */
        request.remove.lineage = handle->history.lineage;
        request.remove.retention.keep_last = size_max(asked->keep_last, 1);
        request.remove.retention.keep_every = asked->keep_every;
    }
    request_encode(&request, &removal->message);
}

/* With the lock. On success the ledger owns `removal`. */
static ckptd_code submit(ckptd *handle, const ckptd_removal *asked, pending_save *removal,
                         ckptd_error *error)
{
    ledger *saves = &handle->saves;
    TRY(daemon_sync_ensure(&handle->daemon, 0, error));
    /* What is removed may be all that the disk has. */
    daemon_sync_flush(&handle->daemon, UINT64_MAX);
    TRY(backpressure_await_room(handle, error));
    TRY(ledger_make_room(saves, error));
    TRY(sync_check_not_replaced(&handle->sync, error));
    removal->sequence = saves->last_sequence + 1;
    if (outcomes_has_unreported_save(&saves->settled)) {
        pending_save_change_intent(removal, INTENT_CANCEL);
    }
    encode_request(handle, asked, removal);
    if (removal->message.failed) {
        return error_no_memory(error);
    }
    daemon_sync_submit(&handle->daemon, removal, false, false);
    return CKPTD_OK;
}

ckptd_code ckptd_remove(ckptd *handle, const ckptd_removal *removal, ckptd_ticket *ticket,
                        ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    if (ticket != NULL) {
        *ticket = 0;
    }
    TRY(handle_check_run(handle, error));
    if (removal == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "the removal is NULL");
    }
    ckptd_removal asked;
    TRY(abi_import(&asked, sizeof asked, removal, "ckptd_removal", error));
    TRY(check_removal(&asked, error));
    sync_lock(&handle->sync);
    ckptd_code code = fence_deferred(&handle->fence, &handle->config.hooks, error);
    sync_unlock_and_warn(&handle->sync);
    if (code != CKPTD_OK || handle->config.rank != 0) {
        return code;
    }

    pending_save *pending = pending_save_create(INTENT_REMOVE);
    if (pending == NULL) {
        return error_no_memory(error);
    }
    sync_lock(&handle->sync);
    code = submit(handle, &asked, pending, error);
    if (code != CKPTD_OK) {
        pending_save_free(pending);
    } else if (ticket != NULL) {
        *ticket = pending->sequence;
    }
    sync_unlock_and_warn(&handle->sync);
    return code;
}

/* ckptd_remove. */
#include <stdlib.h>

#include "client/lib/api/fence.h"
#include "client/lib/base/abi.h"

static ckptd_code check_removal(const ckptd_removal *asked, ckptd_error *error)
{
    const save_meta step_only = {.step = asked->step};
    return asked->label != NULL ? meta_check_label(asked->label, error)
                                : meta_check(&step_only, error);
}

static void compose(const ckptd *handle, const ckptd_removal *asked, pending *queued)
{
    const pending *oldest = TAILQ_FIRST(&handle->saves.unsettled);
    json_out out = message_request("remove");
    json_add_count(&out, out.root, "sequence", queued->sequence);
    json_add_count(&out, out.root, "needs_from", (oldest != NULL ? oldest : queued)->sequence);
    json_add_count(&out, out.root, "lineage",
                   handle->lineage != 0 ? handle->lineage : handle->era.head.lineage);
    meta_write_policy(&handle->retention, &out, out.root);
    if (asked->label != NULL) {
        json_add_text(&out, out.root, "label", asked->label);
        json_add_flag(&out, out.root, "with_checkpoint", asked->with_checkpoint != 0);
    } else {
        json_add_count(&out, out.root, "step", (uint64_t)asked->step);
    }
    json_end(&out, &queued->message);
}

static ckptd_code enqueue(ckptd *handle, const ckptd_removal *asked, pending *queued,
                          ckptd_error *error)
{
    TRY(connection_ensure(handle, 0, error));
    ledger_flush(handle, UINT64_MAX); /* what is removed may be all that the disk has */
    waiter wait = handle_waiter(handle);
    while (ledger_count(&handle->saves) >= MESSAGE_MAX_QUEUED - MESSAGE_MAX_SLOTS) {
        TRY(handle_pause(handle, &wait, "earlier removals", error));
    }
    TRY(ledger_make_room(&handle->saves, error));
    TRY(handle_check_current(handle, error));
    queued->sequence = handle->saves.last_sequence + 1;
    queued->is_removal = true;
    queued->stage = PENDING_READY;
    queued->cancelled = ledger_has_unreported_save(&handle->saves);
    compose(handle, asked, queued);
    return queued->message.failed ? error_no_memory(error) : CKPTD_OK;
}

ckptd_code ckptd_remove(ckptd *handle, const ckptd_removal *removal, ckptd_ticket *ticket,
                        ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    ckptd_ticket spare_ticket = 0;
    ticket = ticket != NULL ? ticket : &spare_ticket;
    *ticket = 0;
    TRY(handle_check(handle, error));
    if (removal == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "the removal is NULL");
    }
    ckptd_removal asked;
    TRY(abi_import(&asked, sizeof asked, removal, "ckptd_removal", error));
    TRY(check_removal(&asked, error));
    pthread_mutex_lock(&handle->mutex);
    const ckptd_code fenced = fence_deferred(handle, &handle->hooks, error);
    handle_unlock(handle);
    if (fenced != CKPTD_OK || handle->rank != 0) {
        return fenced;
    }
    pending *queued = calloc(1, sizeof *queued);
    if (queued == NULL) {
        return error_no_memory(error);
    }
    pthread_mutex_lock(&handle->mutex);
    const ckptd_code code = enqueue(handle, &asked, queued, error);
    if (code == CKPTD_OK) {
        *ticket = queued->sequence;
        ledger_accept(handle, queued);
        connection_wake(handle);
    } else {
        pending_free(queued);
    }
    handle_unlock(handle);
    return code;
}

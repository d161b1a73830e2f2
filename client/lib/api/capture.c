/* Beginning and ending a capture. Its folder is the one in which the save's ranks meet, so what is
 * written there needs no moving. The commit is queued behind the capture's stock files, and fails
 * unless each of them was written. */
#include <inttypes.h>
#include <stdio.h>

#include "client/lib/base/abi.h"
#include "client/lib/session/save_call.h"

static ckptd_code make_folder(ckptd *handle, const save_meta *meta, ckptd_error *error)
{
    const open_run *run = &handle->run;
    const inner_path path =
        name_in(name_epoch_path(run->epoch.number, false).text, meta_folder_name(meta).text);
    folder *staging = &handle->capture.staging;
    TRY(folder_make_in(&run->folder, path.text, staging, NULL, error));
    const int length =
        snprintf(staging->path, sizeof staging->path, "%s/%s", run->absolute_path, path.text);
    if (length >= (int)sizeof staging->path) {
        folder_close(staging);
        return error_set(error, CKPTD_ERR_LIMIT, "the run's path is too long");
    }
    return CKPTD_OK;
}

/* The daemon makes the folder of a postponed epoch before its first job. Removing what is not there
 * is such a job. */
static ckptd_code await_epoch(ckptd *handle, ckptd_error *error)
{
    ckptd_removal nothing = CKPTD_REMOVAL_INIT;
    nothing.step = CKPTD_MAX_STEP;
    ckptd_ticket ticket = 0;
    TRY(ckptd_remove(handle, &nothing, &ticket, error));
    return ticket != 0 ? ckptd_wait(handle, ticket, error) : CKPTD_OK;
}

static ckptd_code open_staging(ckptd *handle, int64_t step, ckptd_error *error)
{
    save_meta meta = {.step = step, .ranks = handle->config.ranks, .is_capture = true};
    TRY(meta_check(&meta, error));
    TRY(save_history_count_call(&handle->history, step, &meta.repeat, error));
    sync_lock(&handle->sync);
    const ckptd_code fencing = fence_deferred(&handle->fence, &handle->config.hooks, error);
    sync_unlock_and_warn(&handle->sync);
    TRY(fencing);
    handle->capture = (open_capture){.staging.fd = -1, .step = step, .repeat = meta.repeat};
    const ckptd_code code = make_folder(handle, &meta, error);
    if (code != CKPTD_ERR_NOT_FOUND) {
        return code;
    }
    if (!handle->run.epoch.is_postponed) {
        return error_set(error, CKPTD_ERR_FENCED,
                         "a newer job took %s over, or the directory was deleted. Open the run "
                         "again to go on saving",
                         handle->config.run_path);
    }
    TRY(await_epoch(handle, error));
    return make_folder(handle, &meta, error);
}

ckptd_code ckptd_capture_begin(ckptd *handle, int64_t step, const char **path, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(handle_check_run(handle, error));
    if (path == NULL || handle->capture.staging.fd >= 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "a capture is open already, or there is nowhere to store its path");
    }
    if (open_staging(handle, step, error) != CKPTD_OK) {
        ckptd_report_refusal(handle, step, error->message);
        return error_prefix(error, "step %" PRId64 " was not saved", step);
    }
    *path = handle->capture.staging.path;
    return CKPTD_OK;
}

static ckptd_code describe(save_call *self, const ckptd_save_options *given, ckptd_error *error)
{
    ckptd *handle = self->handle;
    const open_capture *capture = &handle->capture;
    save_meta *meta = &self->request.save.meta;
    ckptd_save_options options;
    TRY(abi_import(&options, sizeof options, given, "ckptd_save_options", error));
    if (options.file_count > 0 || options.memory_only != 0) {
        return error_set(error, CKPTD_ERR_INVALID, "a capture takes no side files or memory_only");
    }
    self->called_ns = self->began_ns = self->began_ns - capture->stall_ns;
    TRY(save_call_take_options(self, &options, error));
    meta->is_capture = true;
    meta->repeat = capture->repeat;
    meta->signature = capture->signature % COUNT_LIMIT;
    meta->lineage = save_history_lineage_for(&handle->history, &handle->run.epoch.head, meta->step,
                                             meta->signature);
    self->request.save.commit.file_count = capture->file_count;
    self->wanted = (slot_request){.size_bytes = capture->slot_bytes, .slots = MESSAGE_USUAL_SLOTS};
    self->save = pending_save_create(INTENT_WRITE);
    return self->save != NULL ? CKPTD_OK : error_no_memory(error);
}

/* `give_up` is the reason, or NULL. *ticket is 0 if the daemon is told nothing. */
static ckptd_code submit(ckptd *handle, const ckptd_save_options *options, const char *give_up,
                         ckptd_ticket *ticket, ckptd_error *error)
{
    save_call self;
    TRY(save_call_begin(&self, handle, REQUEST_COMMIT, handle->capture.step, ticket, error));
    const ckptd_code described = describe(&self, options, error);
    if (described == CKPTD_OK) {
        self.request.save.commit.give_up = give_up;
        self.save->is_given_up = give_up != NULL;
        self.save->first_file_sequence = handle->capture.first_sequence;
    }
    return save_call_finish(&self, described, error);
}

void ckptd_capture_abandon(ckptd *handle, const char *reason)
{
    ckptd_error shortened;
    if (handle_check(handle, &shortened) != CKPTD_OK || handle->capture.staging.fd < 0) {
        return;
    }
    error_format(&shortened, CKPTD_ERR_INTERRUPTED, "%s", reason != NULL ? reason : "no reason");
    ckptd_error ignored;
    submit(handle, NULL, shortened.message, NULL, &ignored);
    folder_close(&handle->capture.staging);
}

ckptd_code ckptd_capture_end(ckptd *handle, const ckptd_save_options *options, ckptd_ticket *ticket,
                             ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    ckptd_ticket spare = 0;
    ticket = ticket != NULL ? ticket : &spare;
    *ticket = 0;
    TRY(handle_check(handle, error));
    if (handle->capture.staging.fd < 0) {
        return error_set(error, CKPTD_ERR_INVALID, "no capture is open");
    }
    const ckptd_code code = submit(handle, options, NULL, ticket, error);
    if (code == CKPTD_ERR_INVALID && *ticket == 0) {
        ckptd_capture_abandon(handle, error->message);
    }
    folder_close(&handle->capture.staging);
    return code;
}

#include "client/lib/api/resume.h"

#include "client/lib/api/wait.h"
#include "client/lib/base/abi.h"

static ckptd_code await_saves(ckptd *handle, ckptd_error *error)
{
    TRY(sync_check_not_replaced(&handle->sync, error));
    TRY(wait_until_settled(handle, &handle->config.hooks, error));
    if (handle->saves.settled.unreported > 0) {
        sync_warn(&handle->sync, "%s: a save has failed, so it cannot be restored; wait tells why",
                  handle->config.run_path);
    }
    return CKPTD_OK;
}

ckptd_code resume_begin(ckptd *handle, const ckptd_read_options *options, resume_source *source,
                        ckptd_error *error)
{
    TRY(handle_check_run(handle, error));
    ckptd_read_options chosen;
    TRY(abi_import(&chosen, sizeof chosen, options, "ckptd_read_options", error));
    const handle_config *config = &handle->config;
    chosen.hooks = config->hooks;
    chosen.rank = config->rank;
    if (chosen.timeout_ms == 0) {
        chosen.timeout_ms = config->timeout_ms;
    }
    if (chosen.threads == 0) {
        chosen.threads = config->read_threads;
    }

    sync_lock(&handle->sync);
    const ckptd_code code = await_saves(handle, error);
    sync_unlock_and_warn(&handle->sync);
    TRY(code);
    *source = (resume_source){chosen, &handle->run.folder, handle->config.ranks > 1};
    return CKPTD_OK;
}

void resume_lend_slot(ckptd *handle, int64_t step,
                      void (*use)(void *context, const resume_slot *inherited), void *context)
{
    sync_lock(&handle->sync);
    const slot *found = slot_pool_find_inherited(&handle->pool, step);
    if (found != NULL) {
        use(context, &(resume_slot){found->fd, found->size_bytes, found->contents.table_offset,
                                    found->contents.table_bytes});
    }
    sync_unlock(&handle->sync);
}

void resume_end(ckptd *handle, const resume_result *result)
{
    ckptd_error ignored;
    if (handle_check(handle, &ignored) != CKPTD_OK) {
        return;
    }
    save_history *history = &handle->history;
    history->lineage = result->lineage;
    sync_lock(&handle->sync);
    if (result->damaged_from != 0) {
        history->damaged_from = result->damaged_from;
        history->damaged_to = result->damaged_to;
        history->damaged_sequence = handle->saves.last_sequence;
    }
    handle->restored_from_memory_bytes = result->memory_bytes;
    sync_unlock_and_warn(&handle->sync);
}

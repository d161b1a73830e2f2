#include "client/lib/api/resume.h"

#include <string.h>

#include "client/lib/api/wait.h"
#include "client/lib/base/abi.h"
#include "client/lib/cuda/upload.h"
#include "client/lib/staging/layout.h"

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
    TRY(handle_check(handle, error));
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
    handle->history.restores_begun++;
    (void)cuda_upload_take_device(); /* that was another read's */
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

/* What saving the same tensors again would take. */
static slot_request expected_request(const checkpoint_index *loaded)
{
    slot_request wanted = {.size_bytes = loaded->own_bytes,
                           .resident_bytes = sizeof(slot_table_header),
                           .slots = MESSAGE_USUAL_SLOTS};
    for (size_t i = 0; i < loaded->tensors.count; i++) {
        const ckptd_entry *entry = &loaded->tensors.items[i].entry;
        wanted.resident_bytes +=
            sizeof(slot_table_record) + (entry->ndim + 1) * sizeof(uint64_t) + strlen(entry->name);
        if (entry->alias_of != NULL) {
            wanted.resident_bytes += strlen(entry->alias_of);
        } else {
            wanted.size_bytes +=
                LAYOUT_ALIGNMENT +
                (entry->sharing == CKPTD_PER_RANK ? 0U : 2 * sizeof(uint64_t) * (entry->ndim + 1));
        }
    }
    wanted.size_bytes += wanted.resident_bytes;
    return wanted;
}

/* What was restored to a device will be saved from it. */
static int device_to_pin_for(ckptd *handle)
{
    ckptd_error ignored; /* the first save meets it again */
    const int device = cuda_upload_take_device();
    if (device < 0 || device_waiter_start(&handle->devices, &ignored) != CKPTD_OK) {
        return SLOT_POOL_NO_DEVICE;
    }
    return device;
}

void resume_end(ckptd *handle, const resume_result *result)
{
    ckptd_error ignored;
    if (handle_check(handle, &ignored) != CKPTD_OK) {
        return;
    }
    handle->history.lineage = result->lineage;
    if (result->damaged_from != 0) {
        handle->history.damaged_from = result->damaged_from;
        handle->history.damaged_to = result->damaged_to;
    }
    const int device = device_to_pin_for(handle);
    sync_lock(&handle->sync);
    handle->restored_from_memory_bytes = result->memory_bytes;
    if (daemon_sync_was_accepted(&handle->daemon) && !handle->sync.replaced &&
        result->ranks == handle->config.ranks) {
        const slot_request wanted = expected_request(result->index);
        slot_pool_expect(&handle->pool, &wanted, device);
    }
    sync_unlock_and_warn(&handle->sync);
}

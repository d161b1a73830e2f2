#include "client/lib/api/resume.h"

#include <string.h>

#include "client/lib/api/wait.h"
#include "client/lib/base/abi.h"
#include "client/lib/cuda/upload.h"
#include "client/lib/staging/device_waiter.h"
#include "client/lib/staging/layout.h"

ckptd_code resume_begin(ckptd *handle, const ckptd_read_options *options, resume_source *source,
                        ckptd_error *error)
{
    TRY(handle_check(handle, error));
    ckptd_read_options chosen;
    TRY(abi_import(&chosen, sizeof chosen, options, "ckptd_read_options", error));
    chosen.hooks = handle->hooks;
    chosen.rank = handle->rank;
    chosen.timeout_ms = chosen.timeout_ms != 0 ? chosen.timeout_ms : handle->timeout_ms;
    chosen.threads = chosen.threads != 0 ? chosen.threads : handle->given_threads;

    pthread_mutex_lock(&handle->mutex);
    ckptd_code code = handle_check_current(handle, error);
    code = code == CKPTD_OK ? wait_until_settled(handle, &handle->hooks, error) : code;
    if (code == CKPTD_OK && handle->saves.unreported > 0) {
        handle_warn(handle, "%s: a save has failed, so it cannot be restored; wait tells why",
                    handle->run.path);
    }
    handle_unlock(handle);
    TRY(code);
    handle->restores_begun++;
    (void)cuda_upload_take_device(); /* that was another read's */
    *source = (resume_source){chosen, &handle->run, handle->ranks > 1};
    return CKPTD_OK;
}

void resume_lend_slot(ckptd *handle, int64_t step,
                      void (*use)(void *context, const resume_slot *inherited), void *context)
{
    pthread_mutex_lock(&handle->mutex);
    const slot *found = slot_pool_find_inherited(&handle->keeper, step);
    if (found != NULL) {
        use(context, &(resume_slot){found->fd, found->size_bytes, found->held.table_offset,
                                    found->held.table_bytes});
    }
    pthread_mutex_unlock(&handle->mutex);
}

/* What saving the same tensors again would take. */
static need expected_need(const checkpoint_index *loaded)
{
    need wanted = {.size_bytes = loaded->own_bytes,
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
    if (device < 0 || device_waiter_start(handle, &ignored) != CKPTD_OK) {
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
    handle->lineage = result->lineage;
    if (result->damaged_from != 0) {
        handle->retention.damaged_from = result->damaged_from;
        handle->retention.damaged_to = result->damaged_to;
    }
    const int device = device_to_pin_for(handle);
    pthread_mutex_lock(&handle->mutex);
    handle->stats.restored_from_memory_bytes = result->memory_bytes;
    if (handle->link.ever_answered && !handle->replaced && result->ranks == handle->ranks) {
        const need wanted = expected_need(result->index);
        slot_pool_expect(handle, &wanted, device);
    }
    handle_unlock(handle);
}

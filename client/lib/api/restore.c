/* Restoring through a handle: the reader, plus what the next saves need to know. */
#include <string.h>

#include "client/lib/api/abi.h"
#include "client/lib/api/wait.h"
#include "client/lib/cuda/upload.h"
#include "client/lib/reader/reader.h"
#include "client/lib/staging/device_waiter.h"
#include "client/lib/staging/layout.h"

ckptd_code ckptd_restore_begin(ckptd *handle, const ckptd_read_options *options,
                               ckptd_reader **reader, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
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
    TRY(reader_open_run(&handle->run, &chosen, handle->ranks > 1, reader, error));

    pthread_mutex_lock(&handle->mutex);
    const slot *warm = slot_pool_find_inherited(&handle->keeper, (*reader)->info.step);
    if (warm != NULL) {
        slot_source_open(&(*reader)->memory, warm);
    }
    pthread_mutex_unlock(&handle->mutex);
    return CKPTD_OK;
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

void ckptd_restore_end(ckptd *handle, const ckptd_reader *reader)
{
    ckptd_error ignored;
    if (handle_check(handle, &ignored) != CKPTD_OK || reader == NULL || !reader->loaded) {
        return;
    }
    handle->lineage = reader->root.meta.lineage;
    if (reader->damaged_count > 0 || reader->options.before_commit != 0) {
        handle->retention.damaged_from = reader->info.commit + 1;
        handle->retention.damaged_to = reader->from.list.next_commit - 1;
    }
    const int device = device_to_pin_for(handle);
    pthread_mutex_lock(&handle->mutex);
    handle->stats.restored_from_memory_bytes = atomic_load(&reader->memory_bytes);
    if (handle->link.ever_answered && !handle->replaced && reader->info.ranks == handle->ranks) {
        const need wanted = expected_need(&reader->index);
        slot_pool_expect(handle, &wanted, device);
    }
    handle_unlock(handle);
}

ckptd_code ckptd_restore(ckptd *handle, const ckptd_tensor *tensors, size_t count,
                         const ckptd_read_options *options, int64_t *step, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    ckptd_reader *reader = NULL;
    TRY(ckptd_restore_begin(handle, options, &reader, error));
    ckptd_code code = CKPTD_OK;
    while (code == CKPTD_OK && ckptd_reader_read(reader, tensors, count, error) != CKPTD_OK) {
        code = ckptd_reader_fall_back(reader, error);
    }
    if (code == CKPTD_OK) {
        ckptd_restore_end(handle, reader);
        if (step != NULL) {
            *step = reader->info.step;
        }
    } else if (reader->wrote_targets) {
        error_format_suffix(error, ". The tensors are partly overwritten: do not train on them");
    }
    ckptd_reader_close(reader);
    return code;
}

#include "client/lib/staging/layout.h"

#include <stdlib.h>
#include <string.h>

#include "client/lib/base/abi.h"
#include "client/lib/staging/replicas.h"
#include "common/format/side_file.h"
#include "common/tensor/strided.h"
#include "common/tensor/tensor.h"
#include "common/util/text.h"

/* Appends to the data what this rank writes of a tensor. */
static bool add_copy(plan *made, const ckptd_tensor *tensor)
{
    const uint64_t size_bytes = slot_table_data_bytes(tensor);
    if (size_bytes == 0) {
        return true;
    }
    copy_list *list = tensor->memory == CKPTD_CUDA ? &made->from_devices : &made->from_host;
    const placed_copy added = {
        {tensor->name, tensor->data, NULL, size_bytes, tensor->device, tensor->stream},
        made->data_bytes,
        (tensor->flags & CKPTD_DEFERRED) != 0,
        tensor->axis_order != NULL ? tensor : NULL};
    made->data_bytes += size_round_up(size_bytes, LAYOUT_ALIGNMENT);
    made->layout.raw_bytes += size_bytes;
    return copy_list_add(list, &added);
}

static ckptd_code lay_out(plan *made, const ckptd_tensor *given, ckptd_error *error)
{
    table *layout = &made->layout;
    for (size_t i = 0; i < layout->count; i++) {
        ckptd_tensor *tensor = &layout->tensors[i];
        if (tensor->alias_of != NULL) {
            *tensor = (ckptd_tensor){.name = tensor->name, .alias_of = tensor->alias_of};
        }
        strided order;
        if (!strided_of(tensor, &order)) {
            tensor->axis_order = NULL;
        }
        tensor->flags = abi_tensor_flags(given, i) & CKPTD_DEFERRED;
        layout->offsets[i] = made->data_bytes;
        if (!add_copy(made, tensor)) {
            return error_no_memory(error);
        }
    }
    made->resident_bytes = made->table_bytes = slot_table_size(layout);
    if (made->table_bytes > SLOT_TABLE_MAX_BYTES) {
        return error_set(error, CKPTD_ERR_LIMIT,
                         "the names and shapes of the %zu tensors take %s, and the limit is %s",
                         layout->count, text_size(made->table_bytes).text,
                         text_size(SLOT_TABLE_MAX_BYTES).text);
    }
    return CKPTD_OK;
}

ckptd_code layout_make(const ckptd_tensor *tensors, size_t count, bool needs_data, uint32_t ranks,
                       plan *made, ckptd_error *error)
{
    *made = (plan){0};
    table *layout = &made->layout;
    TRY(abi_import_tensors(tensors, count, needs_data, &layout->tensors, error));
    layout->count = count;
    TRY(tensor_check_save(layout->tensors, count, ranks, &layout->further_shards, error));
    TRY(replicas_check(layout->tensors, count, ranks, error));
    layout->offsets = calloc(count + 1, sizeof *layout->offsets);
    return layout->offsets == NULL ? error_no_memory(error) : lay_out(made, tensors, error);
}

ckptd_code layout_add_files(plan *made, const ckptd_file *files, size_t count, ckptd_error *error)
{
    TRY(side_file_check_all(files, count, error));
    for (size_t i = 0; i < count; i++) {
        if (files[i].data == NULL && files[i].size_bytes > 0) {
            return error_set(error, CKPTD_ERR_INVALID, "side file '%s': its data is NULL",
                             files[i].name);
        }
        made->resident_bytes += files[i].size_bytes;
    }
    made->files = files;
    made->file_count = count;
    return CKPTD_OK;
}

void layout_write_resident(const plan *made, char *target)
{
    slot_table_write(&made->layout, target);
    target += made->table_bytes;
    for (size_t i = 0; i < made->file_count; i++) {
        if (made->files[i].size_bytes > 0) {
            target = mempcpy(target, made->files[i].data, made->files[i].size_bytes);
        }
    }
}

ckptd_code layout_check_devices(const plan *made, cuda_stager *stager, ckptd_error *error)
{
    copy_parts all = {0};
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < made->from_devices.all.count; i++) {
        const cuda_copy copy = made->from_devices.all.items[i].copy;
        code = array_push(&all, copy) ? CKPTD_OK : error_no_memory(error);
    }
    code = code == CKPTD_OK ? cuda_stage_check(stager, all.items, all.count, error) : code;
    free(all.items);
    return code;
}

ckptd_code layout_defer(plan *made, const copy_range *all, cuda_stager *stager,
                        const cuda_pins *pins, cuda_pacer **pacer, ckptd_error *error)
{
    *pacer = NULL;
    copy_list later = {0};
    copy_parts parts = {0};
    ckptd_code code = copy_list_move_deferred(&made->from_host, &made->later_from_host) &&
                              copy_list_move_deferred(&made->from_devices, &later) &&
                              copy_list_select(&later, all, &parts)
                          ? CKPTD_OK
                          : error_no_memory(error);
    if (code == CKPTD_OK && parts.count > 0) {
        code = cuda_pacer_create(stager, pins, parts.items, parts.count, pacer, error);
    }
    free(parts.items);
    copy_list_free(&later);
    return code;
}

static ckptd_code start_device_copies(const plan *made, const copy_range *range,
                                      cuda_stager *stager, const cuda_pins *pins,
                                      cuda_batch **copies, ckptd_error *error)
{
    copy_parts parts = {0};
    ckptd_code code =
        copy_list_select(&made->from_devices, range, &parts) ? CKPTD_OK : error_no_memory(error);
    if (code == CKPTD_OK && parts.count > 0) {
        code = cuda_stage_start(stager, pins, parts.items, parts.count, copies, error);
    }
    free(parts.items);
    return code;
}

static ckptd_code supply(const plan *made, const copy_range *range, ckptd_error *error)
{
    const table *layout = &made->layout;
    for (size_t i = 0; i < layout->count && layout->offsets[i] < range->to; i++) {
        const uint64_t offset = layout->offsets[i];
        const uint64_t from = size_max(range->from, offset);
        const uint64_t to = size_min(range->to, offset + layout->tensors[i].size_bytes);
        if (from < to) {
            TRY(made->supplier->read(made->supplier->user, i, from - offset,
                                     range->target + (from - range->from), to - from, error));
        }
    }
    return CKPTD_OK;
}

ckptd_code layout_copy(const plan *made, const copy_range *range, cuda_stager *stager,
                       const cuda_pins *pins, unsigned threads, cuda_batch **copies,
                       ckptd_error *error)
{
    *copies = NULL;
    if (made->supplier != NULL) {
        return supply(made, range, error);
    }
    TRY(start_device_copies(made, range, stager, pins, copies, error));
    copy_list_run(&made->from_host, range, threads);
    return CKPTD_OK;
}

void layout_free(plan *made)
{
    slot_table_free(&made->layout);
    copy_list_free(&made->from_host);
    copy_list_free(&made->from_devices);
    copy_list_free(&made->later_from_host);
}

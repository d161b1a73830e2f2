#include "client/lib/staging/layout.h"

#include <stdlib.h>
#include <string.h>

#include "client/lib/base/abi.h"
#include "client/lib/staging/replicas.h"
#include "common/format/side_file.h"
#include "common/tensor/strided.h"
#include "common/tensor/tensor.h"
#include "common/tensor/tensor_set.h"
#include "common/util/text.h"

/* More than any machine has, and too little to overflow. */
#define MAX_STATE_BYTES (UINT64_C(1) << 45)

/* Appends to the data what this rank writes of a tensor. */
static bool add_copy(save_layout *layout, const ckptd_tensor *tensor)
{
    const uint64_t size_bytes = slot_table_data_bytes(tensor);
    if (size_bytes == 0) {
        return true;
    }
    copy_list *list = tensor->memory == CKPTD_CUDA ? &layout->from_devices : &layout->from_host;
    const placed_copy added = {
        {tensor->name, tensor->data, NULL, size_bytes, tensor->device, tensor->stream},
        layout->data_bytes,
        (tensor->flags & CKPTD_DEFERRED) != 0,
        tensor->axis_order != NULL ? tensor : NULL};
    layout->data_bytes += size_round_up(size_bytes, LAYOUT_ALIGNMENT);
    layout->table.raw_bytes += size_bytes;
    return copy_list_add(list, &added);
}

static ckptd_code lay_out(save_layout *layout, const ckptd_tensor *given, ckptd_error *error)
{
    table *listed = &layout->table;
    for (size_t i = 0; i < listed->count; i++) {
        ckptd_tensor *tensor = &listed->tensors[i];
        if (tensor_is_view(tensor)) {
            *tensor = (ckptd_tensor){.name = tensor->name,
                                     .alias_of = tensor->alias_of,
                                     .dtype = tensor->dtype,
                                     .ndim = tensor->ndim,
                                     .shape = tensor->shape,
                                     .view = tensor->view};
        } else if (tensor->alias_of != NULL) {
            *tensor = (ckptd_tensor){.name = tensor->name, .alias_of = tensor->alias_of};
        }
        strided order;
        if (!strided_of(tensor, &order)) {
            tensor->axis_order = NULL;
        }
        tensor->flags = abi_tensor_flags(given, i) & CKPTD_DEFERRED;
        listed->offsets[i] = layout->data_bytes;
        if (!add_copy(layout, tensor)) {
            return error_no_memory(error);
        }
    }
    layout->resident_bytes = layout->table_bytes = slot_table_size(listed);
    if (layout->table_bytes > SLOT_TABLE_MAX_BYTES) {
        return error_set(error, CKPTD_ERR_LIMIT,
                         "the names and shapes of the %zu tensors take %s, and the limit is %s",
                         listed->count, text_size(layout->table_bytes).text,
                         text_size(SLOT_TABLE_MAX_BYTES).text);
    }
    return CKPTD_OK;
}

ckptd_code layout_make(const ckptd_tensor *tensors, size_t count, bool needs_data, uint32_t ranks,
                       save_layout *layout, ckptd_error *error)
{
    *layout = (save_layout){0};
    table *listed = &layout->table;
    TRY(abi_import_tensors(tensors, count, needs_data, &listed->tensors, error));
    listed->count = count;
    TRY(tensor_set_check(listed->tensors, count, ranks, &listed->further_shards, error));
    TRY(replicas_check(listed->tensors, count, ranks, error));
    listed->offsets = calloc(count + 1, sizeof *listed->offsets);
    if (listed->offsets == NULL) {
        return error_no_memory(error);
    }
    return lay_out(layout, tensors, error);
}

ckptd_code layout_add_files(save_layout *layout, const ckptd_file *files, size_t count,
                            ckptd_error *error)
{
    TRY(side_file_check_all(files, count, error));
    for (size_t i = 0; i < count; i++) {
        if (files[i].data == NULL && files[i].size_bytes > 0) {
            return error_set(error, CKPTD_ERR_INVALID, "side file '%s': its data is NULL",
                             files[i].name);
        }
        layout->resident_bytes += files[i].size_bytes;
    }
    layout->files = files;
    layout->file_count = count;
    return CKPTD_OK;
}

void layout_write_resident(save_layout *layout, uint64_t data_offset, char *target)
{
    for (size_t i = 0; data_offset > 0 && i < layout->table.count; i++) {
        layout->table.offsets[i] += data_offset;
    }
    slot_table_write(&layout->table, target);
    target += layout->table_bytes;
    for (size_t i = 0; i < layout->file_count; i++) {
        if (layout->files[i].size_bytes > 0) {
            target = mempcpy(target, layout->files[i].data, layout->files[i].size_bytes);
        }
    }
}

static ckptd_code check_devices(const copy_list *list, cuda_stager *stager, ckptd_error *error)
{
    copy_parts all = {0};
    for (size_t i = 0; i < list->all.count; i++) {
        if (!array_push(&all, list->all.items[i].copy)) {
            free(all.items);
            return error_no_memory(error);
        }
    }
    const ckptd_code code = cuda_stage_check(stager, all.items, all.count, error);
    free(all.items);
    return code;
}

ckptd_code layout_check(const save_layout *layout, uint64_t extra_bytes, device_waiter *devices,
                        ckptd_error *error)
{
    if (!size_fits(layout->data_bytes, extra_bytes, MAX_STATE_BYTES)) {
        return error_set(error, CKPTD_ERR_LIMIT, "one rank's state is over 32 TiB");
    }
    const copy_list *list = &layout->from_devices;
    if (list->all.count == 0) {
        return CKPTD_OK;
    }
    if (device_waiter_start(devices, error) != CKPTD_OK) {
        return error_prefix(error, "tensor '%s'", list->all.items[0].copy.name);
    }
    return check_devices(list, devices->stager, error);
}

slot_request layout_slot_request(const save_layout *layout, uint64_t extra_bytes, unsigned slots)
{
    return (slot_request){.size_bytes = layout->data_bytes + layout->resident_bytes + extra_bytes,
                          .resident_bytes = layout->resident_bytes,
                          .slots = slots};
}

int layout_first_device(const save_layout *layout)
{
    const copy_list *list = &layout->from_devices;
    return list->all.count > 0 ? list->all.items[0].copy.device : SLOT_POOL_NO_DEVICE;
}

ckptd_code layout_defer(save_layout *layout, const copy_range *all, cuda_stager *stager,
                        const cuda_pins *pins, cuda_paced_copy **paced, ckptd_error *error)
{
    *paced = NULL;
    copy_list on_devices = {0};
    copy_parts parts = {0};
    ckptd_code code = CKPTD_OK;
    if (!copy_list_move_deferred(&layout->from_host, &layout->deferred_on_host) ||
        !copy_list_move_deferred(&layout->from_devices, &on_devices) ||
        !copy_list_select(&on_devices, all, &parts)) {
        code = error_no_memory(error);
    } else if (parts.count > 0) {
        code = cuda_paced_copy_create(stager, pins, parts.items, parts.count, paced, error);
    }
    free(parts.items);
    copy_list_free(&on_devices);
    return code;
}

static ckptd_code start_device_copies(const save_layout *layout, const copy_range *range,
                                      cuda_stager *stager, const cuda_pins *pins,
                                      cuda_batch **batch, ckptd_error *error)
{
    copy_parts parts = {0};
    ckptd_code code = CKPTD_OK;
    if (!copy_list_select(&layout->from_devices, range, &parts)) {
        code = error_no_memory(error);
    } else if (parts.count > 0) {
        code = cuda_stage_start(stager, pins, parts.items, parts.count, batch, error);
    }
    free(parts.items);
    return code;
}

static ckptd_code supply(const save_layout *layout, const copy_range *range, ckptd_error *error)
{
    const table *listed = &layout->table;
    for (size_t i = 0; i < listed->count && listed->offsets[i] < range->to; i++) {
        const uint64_t offset = listed->offsets[i];
        const uint64_t from = size_max(range->from, offset);
        const uint64_t to = size_min(range->to, offset + listed->tensors[i].size_bytes);
        if (from < to) {
            TRY(layout->supplier->read(layout->supplier->user, i, from - offset,
                                       range->target + (from - range->from), to - from, error));
        }
    }
    return CKPTD_OK;
}

ckptd_code layout_copy(const save_layout *layout, const copy_range *range, cuda_stager *stager,
                       const cuda_pins *pins, unsigned threads, cuda_batch **batch,
                       ckptd_error *error)
{
    *batch = NULL;
    if (layout->supplier != NULL) {
        return supply(layout, range, error);
    }
    TRY(start_device_copies(layout, range, stager, pins, batch, error));
    copy_list_run(&layout->from_host, range, threads);
    return CKPTD_OK;
}

void layout_free(save_layout *layout)
{
    slot_table_free(&layout->table);
    copy_list_free(&layout->from_host);
    copy_list_free(&layout->from_devices);
    copy_list_free(&layout->deferred_on_host);
}

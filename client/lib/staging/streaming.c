#include "client/lib/staging/streaming.h"

#include <stdlib.h>
#include <string.h>

#include "common/tensor/strided.h"

/* A device's tensor, of which ranges land in the piece. That memory is pinned, and outlives a copy
 * that is stuck. */
typedef struct download {
    streaming_copy *owner;
    cuda_copy whole;
    char *landing;
} download;

/* Without the lock, as are the next three. */
static ckptd_code download_range(void *context, uint64_t offset, uint64_t size_bytes,
                                 ckptd_error *error)
{
    const download *self = context;
    const streaming_copy *owner = self->owner;
    cuda_copy range = self->whole;
    range.source = (const char *)range.source + offset;
    range.target = self->landing;
    range.size_bytes = size_bytes;
    cuda_batch *batch = NULL;
    ckptd_code code =
        cuda_stage_start(owner->devices->stager, owner->target->pins, &range, 1, &batch, error);
    sync_lock(owner->devices->sync);
    code = device_waiter_await(owner->devices, code, batch, owner->target, owner->wait, error);
    sync_unlock(owner->devices->sync);
    return code;
}

/* Puts what the piece has of the list's tensors in `rows`, which is laid out like the piece. */
static ckptd_code gather(streaming_copy *self, const copy_list *list, const copy_range *piece,
                         char *rows, ckptd_error *error)
{
    size_t first = 0;
    size_t end = 0;
    copy_list_find(list, piece, &first, &end);
    for (size_t i = first; i < end; i++) {
        const placed_copy *each = &list->all.items[i];
        const uint64_t from = size_max(piece->from, each->offset);
        const uint64_t size_bytes =
            size_min(piece->to, each->offset + each->copy.size_bytes) - from;
        char *target = rows + (from - piece->from);
        strided order;
        strided_of(each->reordered, &order);
        if (each->reordered->memory == CKPTD_HOST) {
            strided_gather(&order, each->copy.source, from - each->offset, size_bytes, target);
            continue;
        }
        download device = {self, each->copy, piece->target};
        const strided_source source = {download_range, &device, piece->target,
                                       piece->to - piece->from};
        TRY(strided_gather_from(&order, &source, from - each->offset, size_bytes, target, error));
    }
    return CKPTD_OK;
}

/* It overwrites all of the piece, so it comes before the other copies. */
static ckptd_code gather_from_devices(streaming_copy *self, const copy_range *piece,
                                      ckptd_error *error)
{
    size_t first = 0;
    size_t end = 0;
    copy_list_find(&self->reordered_on_devices, piece, &first, &end);
    if (first == end) {
        return CKPTD_OK;
    }
    char *rows = calloc(piece->to - piece->from, 1);
    if (rows == NULL) {
        return error_no_memory(error);
    }
    const ckptd_code code = gather(self, &self->reordered_on_devices, piece, rows, error);
    if (code == CKPTD_OK) {
        memcpy(piece->target, rows, piece->to - piece->from);
    }
    free(rows);
    return code;
}

static ckptd_code start_piece(streaming_copy *self, const copy_range *piece, cuda_batch **batch,
                              ckptd_error *error)
{
    TRY(gather_from_devices(self, piece, error));
    TRY(gather(self, &self->reordered_on_host, piece, piece->target, error));
    return layout_copy(self->layout, piece, self->devices->stager, self->target->pins,
                       self->devices->sync->config->copy_threads, batch, error);
}

ckptd_code streaming_copy_piece(streaming_copy *self, const copy_range *piece, ckptd_error *error)
{
    sync_unlock(self->devices->sync);
    cuda_batch *batch = NULL;
    const ckptd_code code = start_piece(self, piece, &batch, error);
    sync_lock(self->devices->sync);
    return device_waiter_await(self->devices, code, batch, self->target, self->wait, error);
}

ckptd_code streaming_begin(streaming_copy *self, save_layout *layout, device_waiter *devices,
                           slot *target, waiter *wait, ckptd_error *error)
{
    *self = (streaming_copy){.devices = devices, .layout = layout, .target = target, .wait = wait};
    if (!copy_list_move_reordered(&layout->from_host, &self->reordered_on_host) ||
        !copy_list_move_reordered(&layout->from_devices, &self->reordered_on_devices)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

void streaming_end(streaming_copy *self)
{
    copy_list_free(&self->reordered_on_devices);
    copy_list_free(&self->reordered_on_host);
}

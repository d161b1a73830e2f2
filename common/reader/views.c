#include "common/reader/views.h"

#include <stdlib.h>
#include <string.h>

#include "common/reader/slabs.h"
#include "common/tensor/strided.h"
#include "common/tensor/tensor.h"

/* A box of a view, and the row-major run of its elements that is wanted. */
typedef struct wanted_box {
    uint32_t ndim;
    const uint64_t *strides;
    uint64_t extent[CKPTD_MAX_DIMS];
    uint64_t start; /* in the storage, as is the span */
    uint64_t span;
    uint64_t skipped;
    uint64_t count;
} wanted_box;

/* A range is widened to whole indexes of the first axis. */
static wanted_box box_of(const ckptd_tensor *tensor, const uint64_t *view)
{
    wanted_box box = {.ndim = tensor->ndim,
                      .strides = view + 1,
                      .start = view[0],
                      .span = 1,
                      .count = tensor->size_bytes / ckptd_dtype_size(tensor->dtype)};
    for (uint32_t i = 0; i < box.ndim; i++) {
        uint64_t first = 0;
        box.extent[i] = tensor->shape[i];
        if (tensor->part == CKPTD_BOX) {
            first = tensor->part_offset[i];
            box.extent[i] = tensor->part_extent[i];
        } else if (tensor->part == CKPTD_RANGE && i == 0) {
            const uint64_t row = tensor_elements(tensor->shape + 1, box.ndim - 1);
            first = tensor->part_offset[0] / row;
            box.skipped = tensor->part_offset[0] % row;
            box.extent[0] = size_div_up(box.skipped + box.count, row);
        }
        box.start += first * box.strides[i];
        box.span += (box.extent[i] - 1) * box.strides[i];
    }
    return box;
}

static void gather(const wanted_box *box, size_t element_bytes, const char *span, char *rows)
{
    const uint64_t width = box->ndim > 0 ? box->extent[box->ndim - 1] : 1;
    const uint64_t stride = box->ndim > 0 ? box->strides[box->ndim - 1] : 1;
    for (uint64_t done = 0; done < box->count;) {
        uint64_t at = 0;
        uint64_t rest = box->skipped + done;
        const uint64_t run = size_min(width - rest % width, box->count - done);
        for (uint32_t i = box->ndim; i-- > 0; rest /= box->extent[i]) {
            at += rest % box->extent[i] * box->strides[i];
        }
        const uint64_t piece = stride == 1 ? run : 1;
        for (uint64_t k = 0; k < run; k += piece) {
            memcpy(rows + (done + k) * element_bytes, span + (at + k * stride) * element_bytes,
                   piece * element_bytes);
        }
        done += run;
    }
}

/* `memory` has room for the span, and then for the tensor twice. */
static ckptd_code deliver(const device_upload *upload, const ckptd_tensor *tensor,
                          const wanted_box *box, char *memory, ckptd_error *error)
{
    const size_t element_bytes = ckptd_dtype_size(tensor->dtype);
    char *rows = memory + box->span * element_bytes;
    ckptd_tensor on_host = *tensor;
    if (tensor->memory == CKPTD_CUDA) {
        on_host.data = rows + tensor->size_bytes;
    }
    strided order;
    if (strided_of(tensor, &order)) {
        gather(box, element_bytes, memory, rows);
        strided_scatter(&order, on_host.data, 0, tensor->size_bytes, rows);
    } else {
        gather(box, element_bytes, memory, on_host.data);
    }
    if (tensor->memory != CKPTD_CUDA) {
        return CKPTD_OK;
    }
    if (upload == NULL) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED, FETCH_HOST_ONLY, tensor->name);
    }
    TRY(upload->begin(upload->context, tensor, 1, 1, CHUNK_BYTES, error));
    const ckptd_code code = slabs_upload(upload, &on_host, tensor->device, tensor->data, error);
    ckptd_error ignored;
    const ckptd_code ending = upload->end(upload->context, code == CKPTD_OK ? error : &ignored);
    return code != CKPTD_OK ? code : ending;
}

static ckptd_code fetch_view(const read_pool_input *from, const device_upload *upload,
                             const ckptd_tensor *tensor, const stored_tensor *view,
                             fetch_counters *counters, ckptd_error *error)
{
    const ckptd_entry *storage = &checkpoint_index_find(from->index, view->entry.view_of)->entry;
    const wanted_box box = box_of(tensor, view->view);
    const uint64_t span_bytes = box.span * ckptd_dtype_size(tensor->dtype);
    const ckptd_tensor span = {.name = storage->name,
                               .dtype = storage->dtype,
                               .ndim = storage->ndim,
                               .shape = storage->shape,
                               .data = malloc(span_bytes + 2 * tensor->size_bytes),
                               .size_bytes = span_bytes,
                               .part = CKPTD_RANGE,
                               .part_offset = &box.start,
                               .part_extent = &box.span};
    if (span.data == NULL) {
        return error_no_memory(error);
    }
    ckptd_code code = fetch_tensors(from, &(chunk_cache){0}, NULL, &span, 1, counters, error);
    if (code == CKPTD_OK) {
        code = deliver(upload, tensor, &box, span.data, error);
    }
    free(span.data);
    return code;
}

ckptd_code views_fetch(const read_pool_input *from, const device_upload *upload,
                       const ckptd_tensor *tensors, size_t count, fetch_counters *counters,
                       ckptd_error *error)
{
    for (size_t i = 0; from->index->has_views && i < count; i++) {
        const stored_tensor *stored = checkpoint_index_find(from->index, tensors[i].name);
        if (stored->view != NULL && tensors[i].size_bytes > 0) {
            TRY(fetch_view(from, upload, &tensors[i], stored, counters, error));
        }
    }
    return CKPTD_OK;
}

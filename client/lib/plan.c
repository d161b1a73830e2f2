#include "client/lib/plan.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "client/lib/sized.h"
#include "proto/base/text.h"
#include "proto/base/thread.h"
#include "proto/codec/copy.h"
#include "proto/format/tensor.h"

/* Threads take the slot in pieces of this size, and one is worth starting for every two. */
#define PIECE_BYTES (2 * MIB)

static bool is_on_device(const ckptd_tensor *tensor)
{
    return tensor->memory == CKPTD_CUDA && tensor->size_bytes > 0;
}

static ckptd_code lay_out(plan *made, ckptd_error *error)
{
    table *layout = &made->layout;
    for (size_t i = 0; i < layout->count; i++) {
        ckptd_tensor *tensor = &layout->tensors[i];
        if (tensor->alias_of != NULL) {
            *tensor = (ckptd_tensor){.name = tensor->name, .alias_of = tensor->alias_of};
        }
        layout->offsets[i] = made->table_offset;
        layout->raw_bytes += tensor->size_bytes;
        made->table_offset += size_round_up(tensor->size_bytes, PLAN_ALIGNMENT);
        const cuda_copy copy = {tensor->name,       tensor->data,   NULL,
                                tensor->size_bytes, tensor->device, tensor->stream};
        if (is_on_device(tensor) && !array_push(&made->device_copies, copy)) {
            return error_no_memory(error);
        }
    }
    made->table_bytes = table_size(layout);
    if (made->table_bytes > TABLE_MAX_BYTES) {
        return error_set(error, CKPTD_ERR_LIMIT,
                         "the names and shapes of the %zu tensors take %s, and the limit is %s",
                         layout->count, text_size(made->table_bytes).text,
                         text_size(TABLE_MAX_BYTES).text);
    }
    return CKPTD_OK;
}

ckptd_code plan_make(const ckptd_tensor *tensors, size_t count, bool needs_data, plan *made,
                     ckptd_error *error)
{
    *made = (plan){0};
    table *layout = &made->layout;
    TRY(sized_import_tensors(tensors, count, needs_data, &layout->tensors, error));
    layout->count = count;
    TRY(tensor_check_save(layout->tensors, count, 1, error));
    layout->offsets = calloc(count + 1, sizeof *layout->offsets);
    return layout->offsets == NULL ? error_no_memory(error) : lay_out(made, error);
}

uint64_t plan_slot_bytes(const plan *made)
{
    return made->table_offset + made->table_bytes;
}

void plan_aim(plan *made, char *slot_bytes)
{
    cuda_copy *copy = made->device_copies.items;
    for (size_t i = 0; i < made->layout.count; i++) {
        if (is_on_device(&made->layout.tensors[i])) {
            (copy++)->target = slot_bytes + made->layout.offsets[i];
        }
    }
}

typedef struct copying {
    const plan *made;
    char *slot_bytes;
    _Atomic uint64_t next_offset;
} copying;

static void copy_pieces(void *argument, unsigned member)
{
    copying *work = argument;
    const table *layout = &work->made->layout;
    if (member == 0) {
        table_write(layout, work->slot_bytes + work->made->table_offset);
    }
    size_t first = 0; /* pieces only rise, so each thread walks the tensors once */
    for (uint64_t start = 0;
         (start = atomic_fetch_add(&work->next_offset, PIECE_BYTES)) < work->made->table_offset;) {
        const uint64_t end = start + PIECE_BYTES;
        while (first + 1 < layout->count && layout->offsets[first + 1] <= start) {
            first++;
        }
        for (size_t i = first; i < layout->count && layout->offsets[i] < end; i++) {
            const ckptd_tensor *tensor = &layout->tensors[i];
            const uint64_t from = size_max(start, layout->offsets[i]);
            const uint64_t to = size_min(end, layout->offsets[i] + tensor->size_bytes);
            if (from < to && tensor->memory == CKPTD_HOST) {
                copy_streaming(work->slot_bytes + from,
                               (const char *)tensor->data + (from - layout->offsets[i]), to - from);
            }
        }
    }
}

void plan_copy_host(const plan *made, char *slot_bytes, unsigned threads)
{
    uint64_t host_bytes = made->layout.raw_bytes;
    for (size_t i = 0; i < made->device_copies.count; i++) {
        host_bytes -= made->device_copies.items[i].size_bytes;
    }
    copying work = {made, slot_bytes, 0};
    thread_team((unsigned)size_min(threads, host_bytes / (2 * PIECE_BYTES)), copy_pieces, &work);
}

void plan_free(plan *made)
{
    table_free(&made->layout);
    free(made->device_copies.items);
}

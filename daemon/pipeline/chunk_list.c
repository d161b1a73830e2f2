#include "daemon/pipeline/chunk_list.h"

#include <assert.h>
#include <stdlib.h>

#include "common/codec/chunk.h"
#include "common/tensor/strided.h"

static_assert(CKPTD_MAX_TENSOR_BYTES / CHUNK_BYTES - 1 <= UINT16_MAX, "a chunk's number fits");

chunk_list chunk_list_begin(const table *layout)
{
    return (chunk_list){.layout = layout, .group_bytes[GROUP_VOLATILE] = layout->raw_bytes};
}

void chunk_list_free(chunk_list *list)
{
    free(list->all.items);
    free(list->packs.items);
}

ckptd_code chunk_list_cut(chunk_list *list, size_t count, ckptd_error *error)
{
    while (list->all.count < count && list->next_tensor < list->layout->count) {
        const ckptd_tensor *tensor = &list->layout->tensors[list->next_tensor];
        const uint64_t data_bytes = slot_table_data_bytes(tensor);
        if (list->next_offset == data_bytes) {
            list->next_tensor++;
            list->next_offset = 0;
            continue;
        }
        const chunk_desc next = {
            .tensor = (uint32_t)list->next_tensor,
            .raw_bytes = (uint32_t)size_min(data_bytes - list->next_offset, CHUNK_BYTES),
            .number = (uint16_t)(list->next_offset / CHUNK_BYTES),
            .group = GROUP_VOLATILE,
        };
        if (!array_push(&list->all, next)) {
            return error_no_memory(error);
        }
        list->next_offset += next.raw_bytes;
    }
    return CKPTD_OK;
}

uint64_t chunk_list_slot_offset(const table *layout, const chunk_desc *which)
{
    return layout->offsets[which->tensor] + which->number * CHUNK_BYTES;
}

const char *chunk_list_bytes(const table *layout, const chunk_desc *which, const char *slot,
                             size_t skipped, size_t size_bytes, char *scratch)
{
    strided order;
    if (!strided_of(&layout->tensors[which->tensor], &order)) {
        return slot + chunk_list_slot_offset(layout, which) + skipped;
    }
    const uint64_t start = layout->offsets[which->tensor];
    strided_gather(&order, slot + start, which->number * CHUNK_BYTES + skipped, size_bytes,
                   scratch);
    return scratch;
}

void chunk_list_regroup(chunk_list *list, chunk_desc *which, chunk_group group)
{
    assert(list->group_bytes[which->group] >= which->raw_bytes);
    list->group_bytes[which->group] -= which->raw_bytes;
    list->group_bytes[group] += which->raw_bytes;
    which->group = (uint8_t)group;
}

ckptd_code chunk_list_index(const chunk_list *list, index_writer *index, ckptd_error *error)
{
    size_t at = 0;
    for (size_t tensor = 0; tensor < list->layout->count; tensor++) {
        index_add_tensor(index, &list->layout->tensors[tensor]);
        for (; at < list->all.count && list->all.items[at].tensor == tensor; at++) {
            const chunk_desc *each = &list->all.items[at];
            index_add_chunk(index, &each->place, each->has_nan);
        }
        TRY(index_flush(index, error));
    }
    assert(at == list->all.count);
    index_count_further_shards(index, list->layout->further_shards);
    for (size_t i = 0; i < list->packs.count; i++) {
        index_add_pack(index, (uint32_t)i, &list->packs.items[i], i < list->linked_packs);
    }
    return CKPTD_OK;
}

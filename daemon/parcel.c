#include "daemon/parcel.h"

#include <stdlib.h>

#include "proto/codec/chunk.h"
#include "proto/codec/strided.h"

parcel_list parcel_list_begin(const table *layout)
{
    return (parcel_list){.layout = layout, .route_bytes[ROUTE_CHANGING] = layout->raw_bytes};
}

void parcel_list_free(parcel_list *list)
{
    free(list->all.items);
    free(list->packs.items);
}

ckptd_code parcel_cut(parcel_list *list, size_t count, ckptd_error *error)
{
    while (list->all.count < count && list->next_tensor < list->layout->count) {
        const ckptd_tensor *tensor = &list->layout->tensors[list->next_tensor];
        const uint64_t data_bytes = table_data_bytes(tensor);
        if (list->next_offset == data_bytes) {
            list->next_tensor++;
            list->next_offset = 0;
            continue;
        }
        const parcel next = {
            .slot_offset = list->layout->offsets[list->next_tensor] + list->next_offset,
            .tensor = (uint32_t)list->next_tensor,
            .raw_bytes = (uint32_t)size_min(data_bytes - list->next_offset, CHUNK_BYTES),
            .route = ROUTE_CHANGING,
        };
        if (!array_push(&list->all, next)) {
            return error_no_memory(error);
        }
        list->next_offset += next.raw_bytes;
    }
    return CKPTD_OK;
}

const char *parcel_bytes(const table *layout, const parcel *which, const char *slot, size_t skipped,
                         size_t size_bytes, char *scratch)
{
    strided order;
    if (!strided_of(&layout->tensors[which->tensor], &order)) {
        return slot + which->slot_offset + skipped;
    }
    const uint64_t start = layout->offsets[which->tensor];
    strided_gather(&order, slot + start, which->slot_offset - start + skipped, size_bytes, scratch);
    return scratch;
}

void parcel_reroute(parcel_list *list, parcel *which, parcel_route route)
{
    list->route_bytes[which->route] -= which->raw_bytes;
    list->route_bytes[route] += which->raw_bytes;
    which->route = (uint8_t)route;
}

ckptd_code parcel_index(const parcel_list *list, index_writer *index, ckptd_error *error)
{
    size_t at = 0;
    for (size_t tensor = 0; tensor < list->layout->count; tensor++) {
        index_add_tensor(index, &list->layout->tensors[tensor]);
        for (; at < list->all.count && list->all.items[at].tensor == tensor; at++) {
            const parcel *each = &list->all.items[at];
            index_add_chunk(index, &each->place, each->has_nan);
        }
        TRY(index_flush(index, error));
    }
    index_count_further_shards(index, list->layout->further_shards);
    for (size_t i = 0; i < list->packs.count; i++) {
        index_add_pack(index, (uint32_t)i, &list->packs.items[i], i < list->linked_packs);
    }
    return CKPTD_OK;
}

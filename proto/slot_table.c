#include "proto/slot_table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/tensor/tensor.h"
#include "common/tensor/tensor_set.h"
#include "common/util/text.h"

#define WORD sizeof(uint64_t)

uint64_t slot_table_data_bytes(const ckptd_tensor *tensor)
{
    return tensor_is_copy(tensor) ? 0 : tensor->size_bytes;
}

static slot_table_record record_of(const ckptd_tensor *tensor, uint64_t offset)
{
    return (slot_table_record){
        .offset = offset,
        .size_bytes = tensor->size_bytes,
        .name_bytes = (uint16_t)strlen(tensor->name),
        .alias_bytes = tensor->alias_of == NULL ? 0 : (uint16_t)strlen(tensor->alias_of),
        .dtype = (uint8_t)tensor->dtype,
        .ndim = (uint8_t)tensor->ndim,
        .part = (uint8_t)tensor->part,
        .replica_group = tensor->replica_group,
        .role = (uint8_t)((unsigned)(tensor_is_replica(tensor) + tensor_is_copy(tensor)) |
                          (tensor->axis_order != NULL ? SLOT_TABLE_HAS_ORDER : 0) |
                          (tensor_is_view(tensor) ? SLOT_TABLE_HAS_VIEW : 0)),
    };
}

static size_t order_bytes(const slot_table_record *record)
{
    return (record->role & SLOT_TABLE_HAS_ORDER) != 0 ? record->ndim * sizeof(uint32_t) : 0;
}

static size_t view_numbers(const slot_table_record *record)
{
    return (record->role & SLOT_TABLE_HAS_VIEW) != 0 ? 1U + record->ndim : 0;
}

/* The size of a record with all that follows it. */
static size_t entry_size(const slot_table_record *record)
{
    const ckptd_tensor kind = {.ndim = record->ndim, .part = (ckptd_part)record->part};
    const size_t numbers =
        record->ndim + 2 * (size_t)tensor_part_dims(&kind) + view_numbers(record);
    const size_t text = record->name_bytes + 1U + record->alias_bytes + (record->alias_bytes > 0);
    return sizeof *record + numbers * WORD + size_round_up(order_bytes(record) + text, WORD);
}

uint64_t slot_table_size(const table *layout)
{
    uint64_t size = sizeof(slot_table_header);
    for (size_t i = 0; i < layout->count; i++) {
        const slot_table_record record = record_of(&layout->tensors[i], 0);
        size += entry_size(&record);
    }
    return size;
}

static char *put(char *at, const void *data, size_t size)
{
    return size == 0 ? at : mempcpy(at, data, size);
}

void slot_table_write(const table *layout, void *target)
{
    const slot_table_header header = {SLOT_TABLE_MAGIC, (uint32_t)layout->count};
    char *at = put(target, &header, sizeof header);
    for (size_t i = 0; i < layout->count; i++) {
        const ckptd_tensor *tensor = &layout->tensors[i];
        const slot_table_record record = record_of(tensor, layout->offsets[i]);
        char *end = at + entry_size(&record);
        at = put(at, &record, sizeof record);
        at = put(at, tensor->shape, tensor->ndim * WORD);
        at = put(at, tensor->part_offset, tensor_part_dims(tensor) * WORD);
        at = put(at, tensor->part_extent, tensor_part_dims(tensor) * WORD);
        at = put(at, tensor->view, view_numbers(&record) * WORD);
        at = put(at, tensor->axis_order, order_bytes(&record));
        at = put(at, tensor->name, record.name_bytes + 1U);
        at = put(at, tensor->alias_of, record.alias_bytes);
        memset(at, 0, (size_t)(end - at));
        at = end;
    }
}

static bool is_string(const char *text, size_t length)
{
    return memchr(text, '\0', length + 1) == text + length;
}

/* `record` and all that follows it lie within the table. */
static bool read_entry(const slot_table_record *record, ckptd_tensor *tensor)
{
    const unsigned role = record->role & ~(SLOT_TABLE_HAS_ORDER | SLOT_TABLE_HAS_VIEW);
    *tensor = (ckptd_tensor){
        .dtype = (ckptd_dtype)record->dtype,
        .ndim = record->ndim,
        .shape = (const uint64_t *)(record + 1),
        .size_bytes = record->size_bytes,
        .part = (ckptd_part)record->part,
        .replica = role == SLOT_TABLE_REPLICA_COPY,
        .replicas = role == SLOT_TABLE_SOLE ? 0 : 2,
        .replica_group = record->replica_group,
    };
    tensor->part_offset = tensor->shape + tensor->ndim;
    tensor->part_extent = tensor->part_offset + tensor_part_dims(tensor);
    const uint64_t *view = tensor->part_extent + tensor_part_dims(tensor);
    tensor->view = view_numbers(record) > 0 ? view : NULL;
    const void *rest = view + view_numbers(record);
    tensor->axis_order = (record->role & SLOT_TABLE_HAS_ORDER) != 0 ? rest : NULL;
    tensor->name = (const char *)rest + order_bytes(record);
    if (record->alias_bytes > 0) {
        tensor->alias_of = tensor->name + record->name_bytes + 1;
    }
    return role <= SLOT_TABLE_REPLICA_COPY && is_string(tensor->name, record->name_bytes) &&
           (tensor->alias_of == NULL ||
            (is_string(tensor->alias_of, record->alias_bytes) && record->size_bytes == 0));
}

static ckptd_code read_entries(table *parsed, uint64_t size_bytes, ckptd_error *error)
{
    uint64_t at = sizeof(slot_table_header);
    for (size_t i = 0; i < parsed->count; i++) {
        const slot_table_record *record = (const void *)((const char *)parsed->copy + at);
        if (!size_fits(at, sizeof *record, size_bytes) ||
            !size_fits(at, entry_size(record), size_bytes) ||
            !read_entry(record, &parsed->tensors[i])) {
            return error_set(error, CKPTD_ERR_PROTOCOL,
                             "entry %zu of the tensor table is cut short or malformed", i);
        }
        parsed->offsets[i] = record->offset;
        at += entry_size(record);
    }
    return at == size_bytes
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_PROTOCOL, "bytes follow the tensor table's last entry");
}

static ckptd_code check_ranges(table *parsed, uint64_t data_bytes, ckptd_error *error)
{
    uint64_t end = 0;
    for (size_t i = 0; i < parsed->count; i++) {
        const ckptd_tensor *tensor = &parsed->tensors[i];
        const uint64_t offset = parsed->offsets[i];
        const uint64_t size_bytes = slot_table_data_bytes(tensor);
        if (!size_fits(offset, size_bytes, data_bytes)) {
            return error_set(error, CKPTD_ERR_PROTOCOL,
                             "tensor '%s': its %" PRIu64 " bytes at %" PRIu64
                             " lie outside the slot's %" PRIu64 " bytes of data",
                             tensor->name, size_bytes, offset, data_bytes);
        }
        if (offset < end) {
            return error_set(error, CKPTD_ERR_PROTOCOL,
                             "tensor '%s' starts before the previous one ends", tensor->name);
        }
        end = offset + size_bytes;
        parsed->raw_bytes += size_bytes;
    }
    return CKPTD_OK;
}

ckptd_code slot_table_read(const void *source, uint64_t size_bytes, uint64_t data_bytes,
                           uint32_t ranks, table *parsed, ckptd_error *error)
{
    *parsed = (table){0};
    if (size_bytes > SLOT_TABLE_MAX_BYTES) {
        return error_set(error, CKPTD_ERR_LIMIT, "the tensor table is larger than %s",
                         text_size(SLOT_TABLE_MAX_BYTES).text);
    }
    slot_table_header header = {0};
    if (size_bytes >= sizeof header) {
        memcpy(&header, source, sizeof header);
    }
    if (header.magic != SLOT_TABLE_MAGIC) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "there is no tensor table at table_offset");
    }
    if (header.count > CKPTD_MAX_TENSORS) {
        return error_set(error, CKPTD_ERR_LIMIT,
                         "there are %" PRIu32 " tensors, and the limit is %d", header.count,
                         CKPTD_MAX_TENSORS);
    }
    if (header.count > size_bytes / sizeof(slot_table_record)) {
        return error_set(error, CKPTD_ERR_PROTOCOL, "the tensor table is too short for its count");
    }
    parsed->count = header.count;
    parsed->copy = malloc(size_bytes);
    parsed->tensors = calloc(parsed->count + 1, sizeof *parsed->tensors);
    parsed->offsets = calloc(parsed->count + 1, sizeof *parsed->offsets);
    if (parsed->copy == NULL || parsed->tensors == NULL || parsed->offsets == NULL) {
        return error_no_memory(error);
    }
    memcpy(parsed->copy, source, size_bytes);
    TRY(read_entries(parsed, size_bytes, error));
    TRY(tensor_set_check(parsed->tensors, parsed->count, ranks, &parsed->further_shards, error));
    return check_ranges(parsed, data_bytes, error);
}

void slot_table_free(table *layout)
{
    free(layout->tensors);
    free(layout->offsets);
    free(layout->copy);
    *layout = (table){0};
}

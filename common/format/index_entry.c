#include "common/format/index_entry.h"

#include <string.h>

#include "common/codec/chunk.h"
#include "common/codec/dtype.h"
#include "common/tensor/tensor.h"

/* Reads an array of at most CKPTD_MAX_DIMS numbers, and returns how many. */
static uint32_t read_numbers(json_in *in, const cJSON *object, const char *key, uint64_t *numbers)
{
    uint32_t count = 0;
    const cJSON *array = json_array(in, object, key);
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, array) {
        if (count == CKPTD_MAX_DIMS) {
            json_reject(in, key, "at most 64 numbers");
            break;
        }
        numbers[count++] = json_as_count(in, item, key);
    }
    return count;
}

static void read_part(json_in *in, const cJSON *object, index_entry *line)
{
    ckptd_tensor *tensor = &line->tensor;
    const char *kind = json_text(in, object, "part");
    tensor->part = strcmp(kind, "box") == 0 ? CKPTD_BOX : CKPTD_RANGE;
    if (tensor->part == CKPTD_RANGE && strcmp(kind, "range") != 0) {
        json_reject(in, "part", "\"box\" or \"range\"");
    }
    const uint32_t dims = tensor_part_dims(tensor);
    if (read_numbers(in, object, "offset", line->offset) != dims ||
        read_numbers(in, object, "extent", line->extent) != dims) {
        json_reject(in, "part", "matched by its offset and extent");
    }
}

static void read_view(json_in *in, const cJSON *object, index_entry *line)
{
    line->tensor.view = line->view;
    line->view[0] = json_count(in, object, "start");
    if (read_numbers(in, object, "strides", line->view + 1) != line->tensor.ndim) {
        json_reject(in, "strides", "one for each dimension");
    }
}

static const char *read_name(json_in *in, const cJSON *object, const char *key)
{
    const char *text = json_text(in, object, key);
    if (text[0] == '\0' || strlen(text) > CKPTD_MAX_NAME_BYTES) {
        json_reject(in, key, "a name of 1 to 4096 bytes");
    }
    return text;
}

static ckptd_code read_tensor(json_in *in, const cJSON *object, index_entry *line)
{
    ckptd_tensor *tensor = &line->tensor;
    *tensor = (ckptd_tensor){.name = read_name(in, object, "tensor"),
                             .shape = line->shape,
                             .part_offset = line->offset,
                             .part_extent = line->extent};
    if (json_find(object, "alias_of") != NULL) {
        tensor->alias_of = read_name(in, object, "alias_of");
        if (json_find(object, "strides") == NULL) {
            return in->code;
        }
    }
    const char *dtype = json_text(in, object, "dtype");
    tensor->ndim = read_numbers(in, object, "shape", line->shape);
    if (tensor->alias_of != NULL) {
        read_view(in, object, line);
    } else if (json_find(object, "part") != NULL) {
        read_part(in, object, line);
    }
    if (json_find(object, "group") != NULL) {
        tensor->replica_group = json_count(in, object, "group");
        tensor->replicas = 2;
        tensor->replica = json_find(object, "chunks") == NULL;
    }
    TRY(in->code);
    if (!dtype_from_name(dtype, &tensor->dtype)) {
        return error_set(in->error, CKPTD_ERR_UNSUPPORTED,
                         "ckptd " CKPTD_VERSION " does not know the dtype '%s': upgrade ckptd",
                         dtype);
    }
    bool whole = false;
    if (tensor_measure(tensor, &tensor->size_bytes, &whole, in->error) != CKPTD_OK) {
        in->error->code = CKPTD_ERR_DAMAGED;
        return CKPTD_ERR_DAMAGED;
    }
    return CKPTD_OK;
}

typedef struct line_reader {
    const index_entry_handlers *handlers;
    void *context;
    uint32_t pack_count;
} line_reader;

static ckptd_code handle_line(line_reader *self, json_in *in, const cJSON *object)
{
    const index_entry_handlers *handlers = self->handlers;
    if (handlers->on_tensor != NULL && json_find(object, "tensor") != NULL) {
        index_entry line;
        TRY(read_tensor(in, object, &line));
        return handlers->on_tensor(self->context, in, object, &line);
    }
    if (handlers->on_pack != NULL && json_find(object, "pack") != NULL) {
        if (json_count(in, object, "pack") != self->pack_count++) {
            json_reject(in, "pack", "the next number");
        }
        const pack_line line = pack_line_read(in, object);
        TRY(in->code);
        return handlers->on_pack(self->context, &line, in->error);
    }
    if (handlers->on_file != NULL && json_find(object, "file") != NULL) {
        return handlers->on_file(self->context, in, object);
    }
    if (handlers->on_save != NULL && json_find(object, "save") != NULL) {
        return handlers->on_save(self->context, in, object);
    }
    return CKPTD_OK;
}

static ckptd_code parse_line(void *context, const char *text, size_t length, ckptd_error *error)
{
    cJSON *object = NULL;
    TRY(json_parse(text, length, CKPTD_ERR_DAMAGED, &object, error));
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    const ckptd_code code = handle_line(context, &in, object);
    cJSON_Delete(object);
    return code;
}

ckptd_code index_entry_read_all(store checkpoint, uint32_t rank, const file_record *expected,
                                const index_entry_handlers *handlers, void *context,
                                ckptd_error *error)
{
    line_reader self = {.handlers = handlers, .context = context};
    file_record found;
    return index_scan(checkpoint, rank, expected, parse_line, &self, &found, error);
}

chunk_place index_entry_read_chunk(json_in *in, const cJSON *item, size_t first_pack,
                                   uint64_t raw_bytes)
{
    chunk_place chunk = {0};
    if (!cJSON_IsArray(item) || cJSON_GetArraySize(item) != 4) {
        json_reject(in, "chunks", "a list of [pack, offset, size, hash]");
        return chunk;
    }
    const uint64_t pack = first_pack + json_as_count(in, cJSON_GetArrayItem(item, 0), "chunks");
    chunk.offset = json_as_count(in, cJSON_GetArrayItem(item, 1), "chunks");
    const uint64_t stored_bytes = json_as_count(in, cJSON_GetArrayItem(item, 2), "chunks");
    chunk.hash = checksum_read_hash(in, cJSON_GetArrayItem(item, 3), "chunks");
    if (pack > UINT32_MAX || stored_bytes > raw_bytes + CHUNK_OVERHEAD_BYTES || stored_bytes == 0) {
        json_reject(in, "chunks", "of possible packs and sizes");
    }
    chunk.pack = (uint32_t)pack;
    chunk.stored_bytes = (uint32_t)stored_bytes;
    return chunk;
}

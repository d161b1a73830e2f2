#include "proto/format/contents.h"

#include <stdlib.h>
#include <string.h>

#include "proto/base/dtype.h"
#include "proto/codec/chunk.h"
#include "proto/format/member.h"
#include "proto/format/names.h"
#include "proto/format/side.h"
#include "proto/format/tensor.h"

/* Reads an array of at most CKPTD_MAX_DIMS numbers, and returns how many. */
static uint32_t read_numbers(json_in *in, const cJSON *line, const char *key, uint64_t *numbers)
{
    uint32_t count = 0;
    const cJSON *array = json_array(in, line, key);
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

static void read_part(json_in *in, const cJSON *line, ckptd_tensor *tensor, uint64_t *offset,
                      uint64_t *extent)
{
    const char *kind = json_text(in, line, "part");
    tensor->part = strcmp(kind, "box") == 0 ? CKPTD_BOX : CKPTD_RANGE;
    if (tensor->part == CKPTD_RANGE && strcmp(kind, "range") != 0) {
        json_reject(in, "part", "\"box\" or \"range\"");
    }
    const uint32_t dims = tensor_part_dims(tensor);
    if (read_numbers(in, line, "offset", offset) != dims ||
        read_numbers(in, line, "extent", extent) != dims) {
        json_reject(in, "part", "matched by its offset and extent");
    }
    tensor->part_offset = offset;
    tensor->part_extent = extent;
}

static ckptd_code read_layout(contents *loaded, json_in *in, const cJSON *line, ckptd_entry *entry)
{
    uint64_t shape[CKPTD_MAX_DIMS] = {0};
    uint64_t offset[CKPTD_MAX_DIMS] = {0};
    uint64_t extent[CKPTD_MAX_DIMS] = {0};
    ckptd_tensor tensor = {.shape = shape};
    const char *dtype = json_text(in, line, "dtype");
    tensor.ndim = read_numbers(in, line, "shape", shape);
    if (json_find(line, "part") != NULL) {
        read_part(in, line, &tensor, offset, extent);
    }
    TRY(in->code);
    if (!dtype_from_name(dtype, &tensor.dtype)) {
        return error_set(in->error, CKPTD_ERR_UNSUPPORTED,
                         "ckptd " CKPTD_VERSION " does not know the dtype '%s': upgrade ckptd",
                         dtype);
    }
    bool whole = false;
    if (tensor_measure(&tensor, &entry->size_bytes, &whole, in->error) != CKPTD_OK) {
        in->error->code = CKPTD_ERR_DAMAGED;
        return CKPTD_ERR_DAMAGED;
    }
    if (!whole) {
        return error_set(in->error, CKPTD_ERR_DAMAGED, "only a part of the tensor is stored");
    }
    uint64_t *kept = arena_alloc(&loaded->memory, tensor.ndim * sizeof *kept);
    if (kept == NULL) {
        return error_no_memory(in->error);
    }
    entry->dtype = tensor.dtype;
    entry->ndim = tensor.ndim;
    entry->shape = memcpy(kept, shape, tensor.ndim * sizeof *kept);
    return CKPTD_OK;
}

static chunk_place read_chunk(json_in *in, const cJSON *item, uint64_t raw_bytes)
{
    chunk_place chunk = {0};
    if (!cJSON_IsArray(item) || cJSON_GetArraySize(item) != 4) {
        json_reject(in, "chunks", "a list of [pack, offset, size, hash]");
        return chunk;
    }
    const uint64_t pack = json_as_count(in, cJSON_GetArrayItem(item, 0), "chunks");
    chunk.offset = json_as_count(in, cJSON_GetArrayItem(item, 1), "chunks");
    const uint64_t stored_bytes = json_as_count(in, cJSON_GetArrayItem(item, 2), "chunks");
    chunk.hash = seal_read_hash(in, cJSON_GetArrayItem(item, 3), "chunks");
    if (pack > UINT32_MAX || stored_bytes == 0 || stored_bytes > raw_bytes + CHUNK_OVERHEAD_BYTES) {
        json_reject(in, "chunks", "of possible packs and sizes");
    }
    chunk.pack = (uint32_t)pack;
    chunk.stored_bytes = (uint32_t)stored_bytes;
    return chunk;
}

static ckptd_code read_chunks(contents *loaded, json_in *in, const cJSON *line, ckptd_entry *entry)
{
    const cJSON *chunks = json_array(in, line, "chunks");
    if ((uint64_t)cJSON_GetArraySize(chunks) != size_div_up(entry->size_bytes, CHUNK_BYTES)) {
        json_reject(in, "chunks", "as many as the tensor's size needs");
    }
    TRY(in->code);
    uint64_t left_bytes = entry->size_bytes;
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, chunks) {
        const uint64_t raw_bytes = size_min(left_bytes, CHUNK_BYTES);
        const chunk_place chunk = read_chunk(in, item, raw_bytes);
        TRY(in->code);
        if (!array_push(&loaded->chunks, chunk)) {
            return error_no_memory(in->error);
        }
        entry->stored_bytes += chunk.stored_bytes;
        left_bytes -= raw_bytes;
    }
    return CKPTD_OK;
}

static ckptd_code read_name(contents *loaded, json_in *in, const cJSON *line, const char *key,
                            const char **name)
{
    const char *text = json_text(in, line, key);
    if (text[0] == '\0' || strlen(text) > CKPTD_MAX_NAME_BYTES) {
        json_reject(in, key, "a name of 1 to 4096 bytes");
    }
    TRY(in->code);
    *name = arena_strdup(&loaded->memory, text);
    return *name == NULL ? error_no_memory(in->error) : CKPTD_OK;
}

static ckptd_code read_tensor(contents *loaded, json_in *in, const cJSON *line)
{
    if (loaded->tensors.count == CKPTD_MAX_TENSORS) {
        return error_set(in->error, CKPTD_ERR_LIMIT, "it has over %d tensors", CKPTD_MAX_TENSORS);
    }
    stored_tensor tensor = {.first_chunk = loaded->chunks.count};
    TRY(read_name(loaded, in, line, "tensor", &tensor.entry.name));
    if (json_find(line, "alias_of") != NULL) {
        TRY(read_name(loaded, in, line, "alias_of", &tensor.entry.alias_of));
    } else {
        tensor.entry.has_nan = json_flag(in, line, "nan");
        TRY(read_layout(loaded, in, line, &tensor.entry));
        TRY(read_chunks(loaded, in, line, &tensor.entry));
    }
    return array_push(&loaded->tensors, tensor) ? CKPTD_OK : error_no_memory(in->error);
}

static ckptd_code read_pack(contents *loaded, json_in *in, const cJSON *line)
{
    if (json_count(in, line, "pack") != loaded->packs.count) {
        json_reject(in, "pack", "the next number");
    }
    const file_record record = seal_read_record(in, line);
    TRY(in->code);
    return array_push(&loaded->packs, record) ? CKPTD_OK : error_no_memory(in->error);
}

static ckptd_code read_file(contents *loaded, json_in *in, const cJSON *line)
{
    const char *name = side_read_name(in, line);
    const file_record record = seal_read_record(in, line);
    if (record.size_bytes > CKPTD_MAX_FILE_BYTES || loaded->files.count == CKPTD_MAX_FILES) {
        json_reject(in, "file", "within the limits for side files");
    }
    TRY(in->code);
    const stored_file next = {{arena_strdup(&loaded->memory, name), NULL, record.size_bytes},
                              record};
    return next.entry.name != NULL && array_push(&loaded->files, next) ? CKPTD_OK
                                                                       : error_no_memory(in->error);
}

static ckptd_code read_line(void *context, const char *text, size_t length, ckptd_error *error)
{
    cJSON *line = NULL;
    TRY(json_parse(text, length, CKPTD_ERR_DAMAGED, &line, error));
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    ckptd_code code = CKPTD_OK;
    if (json_find(line, "tensor") != NULL) {
        code = read_tensor(context, &in, line);
    } else if (json_find(line, "pack") != NULL) {
        code = read_pack(context, &in, line);
    } else if (json_find(line, "file") != NULL) {
        code = read_file(context, &in, line);
    }
    cJSON_Delete(line);
    return code;
}

static ckptd_code resolve_aliases(contents *loaded, ckptd_error *error)
{
    for (size_t i = 0; i < loaded->tensors.count; i++) {
        stored_tensor *alias = &loaded->tensors.items[i];
        if (alias->entry.alias_of == NULL) {
            continue;
        }
        const char *name = alias->entry.name;
        const stored_tensor *target = contents_find(loaded, alias->entry.alias_of);
        if (target == NULL || target->entry.alias_of != NULL) {
            return error_set(error, CKPTD_ERR_DAMAGED, "the alias '%s' names no stored tensor",
                             name);
        }
        *alias = *target;
        alias->entry.alias_of = target->entry.name;
        alias->entry.name = name;
        alias->entry.stored_bytes = 0;
    }
    return CKPTD_OK;
}

/* No stored byte serves twice, so that a small file cannot stand for a vast tensor. */
static ckptd_code check_places(const contents *loaded, ckptd_error *error)
{
    uint64_t *ends = calloc(loaded->packs.count + 1, sizeof *ends);
    if (ends == NULL) {
        return error_no_memory(error);
    }
    bool fits = true;
    for (size_t i = 0; fits && i < loaded->chunks.count; i++) {
        const chunk_place *chunk = &loaded->chunks.items[i];
        fits = chunk->pack < loaded->packs.count && chunk->offset >= ends[chunk->pack] &&
               size_fits(chunk->offset, chunk->stored_bytes,
                         loaded->packs.items[chunk->pack].size_bytes);
        if (fits) {
            ends[chunk->pack] = chunk->offset + chunk->stored_bytes;
        }
    }
    free(ends);
    return fits ? CKPTD_OK
                : error_set(error, CKPTD_ERR_DAMAGED, "a chunk overlaps another or is in no pack");
}

static ckptd_code link_entries(contents *loaded, ckptd_error *error)
{
    const stored_tensor *first = loaded->tensors.items;
    TRY(namemap_build(&loaded->names, first == NULL ? NULL : &first->entry.name, sizeof *first,
                      loaded->tensors.count, CKPTD_ERR_DAMAGED, error));
    TRY(resolve_aliases(loaded, error));
    return check_places(loaded, error);
}

/* The first tensor with a chunk in `pack`, to name when the whole pack is wrong. */
static const char *first_tensor_in(const contents *loaded, uint32_t pack)
{
    for (size_t i = 0; i < loaded->tensors.count; i++) {
        const stored_tensor *tensor = &loaded->tensors.items[i];
        for (size_t k = 0; k < size_div_up(tensor->entry.size_bytes, CHUNK_BYTES); k++) {
            if (loaded->chunks.items[tensor->first_chunk + k].pack == pack) {
                return tensor->entry.name;
            }
        }
    }
    return "";
}

static ckptd_code check_packs(const folder *checkpoint, const contents *loaded, ckptd_error *error)
{
    for (uint32_t pack = 0; pack < loaded->packs.count; pack++) {
        file opened;
        if (member_open(checkpoint, name_pack(loaded->rank, pack).text,
                        loaded->packs.items[pack].size_bytes, &opened, error) != CKPTD_OK) {
            return error_suffix(error, " (it starts with tensor '%s')",
                                first_tensor_in(loaded, pack));
        }
        file_close(&opened);
    }
    return CKPTD_OK;
}

ckptd_code contents_load(const folder *checkpoint, uint32_t rank, const file_record *expected,
                         contents *loaded, ckptd_error *error)
{
    *loaded = (contents){.rank = rank};
    file_record found;
    TRY(index_scan(checkpoint, rank, expected, read_line, loaded, &found, error));
    if (link_entries(loaded, error) != CKPTD_OK) {
        return error_prefix(error, "%s/%s", checkpoint->path, name_index(rank).text);
    }
    /* Frameworks open side files by name, so they are checked now, while there is a way back. */
    for (size_t i = 0; i < loaded->files.count; i++) {
        const stored_file *side = &loaded->files.items[i];
        TRY(side_read(checkpoint, side->entry.name, &side->record, NULL, error));
    }
    return check_packs(checkpoint, loaded, error);
}

const stored_tensor *contents_find(const contents *loaded, const char *name)
{
    const size_t position = namemap_find(&loaded->names, name);
    return position == NAMEMAP_ABSENT ? NULL : &loaded->tensors.items[position];
}

void contents_free(contents *loaded)
{
    free(loaded->tensors.items);
    free(loaded->chunks.items);
    free(loaded->packs.items);
    free(loaded->files.items);
    namemap_free(&loaded->names);
    arena_free(&loaded->memory);
    *loaded = (contents){0};
}

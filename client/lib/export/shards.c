#include "client/lib/export/shards.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/interop/safetensors_frame.h"
#include "common/util/size.h"

/* Where the file that starts with weight number `first` ends. */
static size_t shard_end(const weights *gathered, size_t first, uint64_t max_bytes)
{
    uint64_t size_bytes = 0;
    size_t end = first;
    for (; end < gathered->list.count; end++) {
        const uint64_t next_bytes = gathered->list.items[end].size_bytes;
        if (size_bytes > 0 && !size_fits(size_bytes, next_bytes, max_bytes)) {
            break;
        }
        size_bytes += next_bytes;
    }
    return end;
}

/* The format allows no padding, so elements are aligned only if the widest come first. */
static int widest_first(const void *a, const void *b)
{
    const weight *left = a;
    const weight *right = b;
    const int order = COMPARE(ckptd_dtype_size(right->dtype), ckptd_dtype_size(left->dtype));
    return order != 0 ? order : strcmp(left->name, right->name);
}

/* With the eight bytes of its length in front. */
static ckptd_code make_header(const weight *items, size_t count, buffer *header, ckptd_error *error)
{
    static const char metadata[] = "\"format\":\"pt\"";
    ckptd_tensor *tensors = calloc(count + 1, sizeof *tensors);
    if (tensors == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < count; i++) {
        tensors[i] = (ckptd_tensor){.name = items[i].name,
                                    .dtype = items[i].dtype,
                                    .ndim = items[i].entry->ndim,
                                    .shape = items[i].entry->shape,
                                    .size_bytes = items[i].size_bytes};
    }
    stock_frame frame = {.tensors = tensors,
                         .count = count,
                         .metadata = metadata,
                         .metadata_bytes = strlen(metadata)};
    safetensors_frame_head(&frame, header);
    free(tensors);
    if (header->failed) {
        return error_no_memory(error);
    }
    if (safetensors_frame_check_head(header->size, error) != CKPTD_OK) {
        return error_set(error, CKPTD_ERR_LIMIT,
                         "the names of %zu tensors do not fit one file: choose smaller shards",
                         count);
    }
    return CKPTD_OK;
}

static ckptd_code write_shard(weight *items, size_t count, const char *name, tensor_writer *writer,
                              const output *out, ckptd_error *error)
{
    qsort(items, count, sizeof *items, widest_first);
    buffer header = {0};
    file created = FILE_CLOSED;
    ckptd_code code = make_header(items, count, &header, error);
    if (code != CKPTD_OK) {
        goto done;
    }
    if (file_create(&out->draft, name, false, &created, error) != CKPTD_OK ||
        file_write(&created, header.data, header.size, 0, error) != CKPTD_OK ||
        tensor_writer_write(writer, items, count, &created, header.size, error) != CKPTD_OK) {
        code = error_code(error);
        goto done;
    }
    code = file_finish(&created, error);
done:
    file_close(&created);
    buffer_free(&header);
    return code;
}

static ckptd_code write_several(weights *gathered, uint64_t max_bytes, size_t shard_count,
                                tensor_writer *writer, const output *out, ckptd_error *error)
{
    buffer index = {0};
    buffer_printf(&index, "{\n  \"metadata\": {\"total_size\": %" PRIu64 "},\n  \"weight_map\": {",
                  gathered->size_bytes);
    ckptd_code code = CKPTD_OK;
    for (size_t at = 0, number = 1; code == CKPTD_OK && number <= shard_count; number++) {
        char name[NAME_MAX + 1];
        snprintf(name, sizeof name, "model-%05zu-of-%05zu.safetensors", number, shard_count);
        const size_t end = shard_end(gathered, at, max_bytes);
        code = write_shard(&gathered->list.items[at], end - at, name, writer, out, error);
        for (; at < end; at++) {
            buffer_append_text(&index, at > 0 ? ",\n    " : "\n    ");
            json_quote(&index, gathered->list.items[at].name);
            buffer_printf(&index, ": \"%s\"", name);
        }
    }
    buffer_append_text(&index, "\n  }\n}\n");
    if (code == CKPTD_OK) {
        code = output_write(out, "model.safetensors.index.json", &index, error);
    }
    buffer_free(&index);
    return code;
}

ckptd_code shards_write(weights *gathered, uint64_t max_shard_bytes, tensor_writer *writer,
                        const output *out, ckptd_error *error)
{
    size_t shard_count = 0;
    for (size_t at = 0; at < gathered->list.count; at = shard_end(gathered, at, max_shard_bytes)) {
        shard_count++;
    }
    /* PEFT reads no index. */
    if (shard_count > 1 && !out->is_adapter) {
        return write_several(gathered, max_shard_bytes, shard_count, writer, out, error);
    }
    return write_shard(gathered->list.items, gathered->list.count,
                       out->is_adapter ? "adapter_model.safetensors" : "model.safetensors", writer,
                       out, error);
}

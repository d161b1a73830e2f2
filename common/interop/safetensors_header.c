#include "common/interop/safetensors_header.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/interop/safetensors_dtype.h"
#include "common/tensor/tensor.h"
#include "common/util/json.h"
#include "common/util/size.h"

#define METADATA "__metadata__"

ckptd_code safetensors_measure_header(const unsigned char *start, uint64_t file_bytes,
                                      uint64_t *header_bytes, ckptd_error *error)
{
    if (file_bytes <= SAFETENSORS_PREFIX_BYTES) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "it is cut short: its %" PRIu64 " bytes hold no header", file_bytes);
    }
    const unsigned char first = start[SAFETENSORS_PREFIX_BYTES];
    if (first == '\0' || strchr("{ \t\r\n", first) == NULL) {
        return error_set(error, CKPTD_ERR_DAMAGED, "it does not start with a safetensors header");
    }
    uint64_t length = 0;
    for (size_t i = SAFETENSORS_PREFIX_BYTES; i-- > 0;) {
        length = length << 8 | start[i];
    }
    if (length > SAFETENSORS_MAX_HEADER_BYTES) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "its header is oversized: it claims %" PRIu64
                         " bytes, and the format allows %d",
                         length, SAFETENSORS_MAX_HEADER_BYTES);
    }
    if (!size_fits(SAFETENSORS_PREFIX_BYTES, length, file_bytes)) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "it is cut short: its header takes %" PRIu64
                         " bytes, and the whole file has %" PRIu64,
                         length, file_bytes);
    }
    *header_bytes = length;
    return CKPTD_OK;
}

static ckptd_code read_shape(const cJSON *list, arena *memory, safetensors_item *item,
                             ckptd_error *error)
{
    const int ndim = cJSON_GetArraySize(list);
    if (ndim > CKPTD_MAX_DIMS) {
        return error_set(error, CKPTD_ERR_LIMIT, "it has %d dimensions, and the limit is %d", ndim,
                         CKPTD_MAX_DIMS);
    }
    uint64_t *shape = arena_alloc(memory, ((size_t)ndim + 1) * sizeof *shape);
    if (shape == NULL) {
        return error_no_memory(error);
    }
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    for (const cJSON *extent = list->child; extent != NULL; extent = extent->next) {
        shape[item->ndim++] = json_as_count(&in, extent, "shape");
    }
    item->shape = shape;
    /* The format counts 4-bit numbers, where torch counts the bytes that hold two. */
    const unsigned packing = safetensors_dtype_packing(item->dtype);
    if (in.code == CKPTD_OK && packing > 1) {
        if (item->ndim == 0 || shape[item->ndim - 1] % packing != 0) {
            return error_set(error, CKPTD_ERR_UNSUPPORTED,
                             "its rows of 4-bit numbers do not fill whole bytes");
        }
        shape[item->ndim - 1] /= packing;
    }
    return in.code;
}

static ckptd_code read_place(const cJSON *offsets, safetensors_item *item, ckptd_error *error)
{
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    item->offset = json_as_count(&in, cJSON_GetArrayItem(offsets, 0), "data_offsets");
    const uint64_t end = json_as_count(&in, cJSON_GetArrayItem(offsets, 1), "data_offsets");
    if (cJSON_GetArraySize(offsets) != 2 || end < item->offset) {
        json_reject(&in, "data_offsets", "a start, and an end that is not before it");
    }
    TRY(in.code);
    const ckptd_tensor described = {.dtype = item->dtype, .ndim = item->ndim, .shape = item->shape};
    bool whole = false;
    TRY(tensor_measure(&described, &item->size_bytes, &whole, error));
    if (item->size_bytes != end - item->offset) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "%s takes %" PRIu64 " bytes, but its offsets span %" PRIu64,
                         tensor_describe(item->dtype, item->ndim, item->shape).text,
                         item->size_bytes, end - item->offset);
    }
    return CKPTD_OK;
}

static ckptd_code read_tensor(const cJSON *node, safetensors_header *parsed, ckptd_error *error)
{
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    const char *dtype = json_text(&in, node, "dtype");
    const cJSON *shape = json_array(&in, node, "shape");
    const cJSON *offsets = json_array(&in, node, "data_offsets");
    TRY(in.code);
    safetensors_item item = {0};
    if (!safetensors_dtype_from_name(dtype, &item.dtype)) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED, "ckptd has no dtype for '%.40s'", dtype);
    }
    TRY(read_shape(shape, &parsed->memory, &item, error));
    TRY(read_place(offsets, &item, error));
    item.name = arena_strdup(&parsed->memory, node->string);
    if (item.name == NULL || !array_push(&parsed->tensors, item)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static ckptd_code read_metadata(const cJSON *node, safetensors_header *parsed, ckptd_error *error)
{
    if (!cJSON_IsObject(node) && !cJSON_IsNull(node)) {
        return error_set(error, CKPTD_ERR_DAMAGED, "\"" METADATA "\" must be an object");
    }
    for (const cJSON *child = node->child; child != NULL; child = child->next) {
        if (!cJSON_IsString(child)) {
            continue; /* against the format, but the tensors do not depend on it */
        }
        const safetensors_pair pair = {arena_strdup(&parsed->memory, child->string),
                                       arena_strdup(&parsed->memory, child->valuestring)};
        if (pair.key == NULL || pair.value == NULL || !array_push(&parsed->metadata, pair)) {
            return error_no_memory(error);
        }
    }
    return CKPTD_OK;
}

static ckptd_code read_all(const cJSON *root, safetensors_header *parsed, ckptd_error *error)
{
    for (const cJSON *node = root->child; node != NULL; node = node->next) {
        if (strcmp(node->string, METADATA) == 0) {
            TRY(read_metadata(node, parsed, error));
        } else if (read_tensor(node, parsed, error) != CKPTD_OK) {
            return error_prefix(error, "tensor '%.200s'", node->string);
        }
    }
    return CKPTD_OK;
}

static int compare_places(const void *left, const void *right)
{
    const safetensors_item *a = left;
    const safetensors_item *b = right;
    if (a->offset != b->offset) {
        return COMPARE(a->offset, b->offset);
    }
    return a->size_bytes != b->size_bytes ? COMPARE(a->size_bytes, b->size_bytes)
                                          : strcmp(a->name, b->name);
}

static ckptd_code check_cover(safetensors_header *parsed, uint64_t data_bytes, ckptd_error *error)
{
    safetensors_item *items = parsed->tensors.items;
    if (parsed->tensors.count > 1) {
        qsort(items, parsed->tensors.count, sizeof *items, compare_places);
    }
    uint64_t end = 0;
    for (size_t i = 0; i < parsed->tensors.count; i++) {
        if (i > 0 && items[i].offset < end) {
            return error_set(error, CKPTD_ERR_DAMAGED, "the tensors '%.200s' and '%.200s' overlap",
                             items[i - 1].name, items[i].name);
        }
        if (items[i].offset > end) {
            return error_set(error, CKPTD_ERR_DAMAGED,
                             "the %" PRIu64 " bytes before '%.200s' belong to no tensor",
                             items[i].offset - end, items[i].name);
        }
        end = items[i].offset + items[i].size_bytes;
    }
    if (end > data_bytes) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "it is cut short: its tensors take %" PRIu64 " bytes, and it has %" PRIu64,
                         end, data_bytes);
    }
    if (end != data_bytes) {
        return error_set(error, CKPTD_ERR_DAMAGED, "its last %" PRIu64 " bytes belong to no tensor",
                         data_bytes - end);
    }
    return CKPTD_OK;
}

ckptd_code safetensors_parse_header(const char *text, size_t length, uint64_t data_bytes,
                                    safetensors_header *parsed, ckptd_error *error)
{
    *parsed = (safetensors_header){0};
    cJSON *root = NULL;
    if (json_parse_large(text, length, CKPTD_ERR_DAMAGED, &root, error) != CKPTD_OK) {
        return error_prefix(error, "its header");
    }
    ckptd_code code = read_all(root, parsed, error);
    cJSON_Delete(root);
    if (code == CKPTD_OK) {
        code = check_cover(parsed, data_bytes, error);
    }
    if (code != CKPTD_OK) {
        safetensors_free_header(parsed);
    }
    return code;
}

void safetensors_free_header(safetensors_header *parsed)
{
    free(parsed->tensors.items);
    free(parsed->metadata.items);
    arena_free(&parsed->memory);
    *parsed = (safetensors_header){0};
}

/* The header is spelled as safetensors itself spells it. In a lone file it starts with the index:
 *
 *     {"__metadata__": {"ckptd":"0000012345 <so many bytes of room>",...
 *
 * No other writer puts a space after the first colon and none after the second. So a file to which
 * another tool has copied this metadata does not pass for ckptd's. */
#include "common/interop/safetensors_frame.h"

#include <endian.h>
#include <inttypes.h>
#include <string.h>

#include "common/interop/safetensors_dtype.h"
#include "common/interop/safetensors_header.h"
#include "common/util/json.h"
#include "common/util/size.h"
#include "common/util/text.h"

#define MARK "{\"__metadata__\": {\"" STOCK_FRAME_INDEX_KEY "\":\""
#define ROOM_OFFSET (SAFETENSORS_PREFIX_BYTES + sizeof MARK "0000012345 " - 1)

ckptd_code safetensors_frame_check(const stock_frame *self, ckptd_error *error)
{
    size_t element_bytes = SIZE_MAX;
    for (size_t i = 0; i < self->count; i++) {
        const ckptd_tensor *tensor = &self->tensors[i];
        if (tensor->alias_of != NULL) {
            continue;
        }
        if (safetensors_dtype_name(tensor->dtype) == NULL ||
            (safetensors_dtype_packing(tensor->dtype) > 1 && tensor->ndim == 0)) {
            return error_set(error, CKPTD_ERR_INVALID, "tensor '%s': safetensors cannot hold %s",
                             tensor->name, ckptd_dtype_name(tensor->dtype));
        }
        if (ckptd_dtype_size(tensor->dtype) > element_bytes) {
            return error_set(error, CKPTD_ERR_INVALID, "tensor '%s' follows smaller elements",
                             tensor->name);
        }
        element_bytes = ckptd_dtype_size(tensor->dtype);
    }
    return CKPTD_OK;
}

ckptd_code safetensors_frame_check_head(size_t head_bytes, ckptd_error *error)
{
    if (head_bytes > SAFETENSORS_MAX_HEADER_BYTES) {
        return error_set(error, CKPTD_ERR_LIMIT,
                         "the header would take %s, and safetensors reads at most 100 MB",
                         text_size(head_bytes).text);
    }
    return CKPTD_OK;
}

/* Returns whether there is any. */
static bool put_metadata(stock_frame *self, buffer *out)
{
    if (self->index_bytes > 0) {
        self->index_offset = ROOM_OFFSET;
        buffer_printf(out, MARK "%010" PRIu64 " ", self->index_bytes);
        buffer_append_repeated(out, ' ', self->index_bytes);
        buffer_append_text(out, self->metadata_bytes > 0 ? "\"," : "\"");
    } else if (self->metadata_bytes > 0) {
        buffer_append_text(out, "{\"__metadata__\":{");
    } else {
        buffer_append_text(out, "{");
        return false;
    }
    buffer_append(out, self->metadata, self->metadata_bytes);
    buffer_append_text(out, "}");
    return true;
}

static void put_tensor(const ckptd_tensor *tensor, uint64_t offset, buffer *out)
{
    json_quote(out, tensor->name);
    buffer_printf(out, ":{\"dtype\":\"%s\",\"shape\":[", safetensors_dtype_name(tensor->dtype));
    for (uint32_t i = 0; i < tensor->ndim; i++) {
        const unsigned packing =
            i + 1 == tensor->ndim ? safetensors_dtype_packing(tensor->dtype) : 1;
        buffer_printf(out, "%s%" PRIu64, i > 0 ? "," : "", tensor->shape[i] * packing);
    }
    buffer_printf(out, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", offset,
                  offset + tensor->size_bytes);
}

void safetensors_frame_head(stock_frame *self, buffer *out)
{
    const size_t start = out->size;
    buffer_append_repeated(out, '\0', SAFETENSORS_PREFIX_BYTES);
    bool needs_comma = put_metadata(self, out);
    uint64_t offset = 0;
    for (size_t i = 0; i < self->count; i++) {
        if (self->tensors[i].alias_of == NULL) {
            buffer_append_text(out, needs_comma ? "," : "");
            put_tensor(&self->tensors[i], offset, out);
            offset += self->tensors[i].size_bytes;
            needs_comma = true;
        }
    }
    buffer_append_text(out, "}");
    const size_t size_bytes = out->size - start;
    buffer_append_repeated(out, ' ', size_round_up(size_bytes, 8) - size_bytes);
    if (!out->failed) {
        const uint64_t length = htole64(out->size - start - SAFETENSORS_PREFIX_BYTES);
        memcpy(out->data + start, &length, sizeof length);
    }
}

stock_mark safetensors_frame_read_mark(const char *start)
{
    const char *header = start + SAFETENSORS_PREFIX_BYTES;
    if (memcmp(header, MARK, strlen(MARK)) != 0) {
        return (stock_mark){0};
    }
    stock_mark mark = {CKPTD_SAFETENSORS, ROOM_OFFSET, 0};
    char digits[sizeof "0000012345"] = "";
    memcpy(digits, header + strlen(MARK), sizeof digits - 1);
    text_parse_count(digits, &mark.index_bytes);
    return mark;
}

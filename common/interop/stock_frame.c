#include "common/interop/stock_frame.h"

#include <string.h>

#include "common/interop/safetensors_frame.h"
#include "common/interop/zip_frame.h"
#include "common/util/json.h"

void stock_frame_head(stock_frame *self, buffer *out)
{
    const size_t start = out->size;
    if (self->format == CKPTD_SAFETENSORS) {
        safetensors_frame_head(self, out);
    }
    self->offset = out->size - start;
}

void stock_frame_before(stock_frame *self, const ckptd_tensor *tensor, buffer *out)
{
    const size_t start = out->size;
    if (self->format == CKPTD_TORCH_ZIP) {
        zip_frame_before(self, tensor, out);
    }
    self->offset += out->size - start;
}

void stock_frame_after(stock_frame *self, const ckptd_tensor *tensor, uint32_t crc, buffer *out)
{
    const size_t start = out->size;
    if (self->format == CKPTD_TORCH_ZIP) {
        zip_frame_after(self, tensor, crc, out);
    }
    self->offset += tensor->size_bytes + out->size - start;
}

void stock_frame_tail(stock_frame *self, buffer *out)
{
    const size_t start = out->size;
    if (self->format == CKPTD_TORCH_ZIP) {
        zip_frame_tail(self, out);
    }
    self->offset += out->size - start;
}

ckptd_code stock_frame_measure(stock_frame *self, ckptd_error *error)
{
    if (self->format == CKPTD_SAFETENSORS) {
        TRY(safetensors_frame_check(self, error));
    }
    stock_frame trial = *self;
    buffer bytes = {0};
    stock_frame_head(&trial, &bytes);
    const size_t head_bytes = bytes.size;
    for (size_t i = 0; i < self->count; i++) {
        if (self->tensors[i].alias_of == NULL) {
            bytes.size = 0;
            stock_frame_before(&trial, &self->tensors[i], &bytes);
            stock_frame_after(&trial, &self->tensors[i], 0, &bytes);
        }
    }
    stock_frame_tail(&trial, &bytes);
    self->index_offset = trial.index_offset;
    self->size_bytes = trial.offset;
    const bool has_failed = bytes.failed;
    buffer_free(&bytes);
    stock_frame_free(&trial);
    if (has_failed) {
        return error_no_memory(error);
    }
    return safetensors_frame_check_head(head_bytes, error);
}

void stock_frame_free(stock_frame *self)
{
    buffer_free(&self->directory);
}

/* In safetensors the room is the inside of a JSON string. */
void stock_frame_encode_index(ckptd_format format, const char *index, buffer *out)
{
    if (format == CKPTD_TORCH_ZIP) {
        buffer_append_text(out, index);
        return;
    }
    buffer quoted = {0};
    json_quote(&quoted, index);
    out->failed |= quoted.failed;
    if (!quoted.failed) {
        buffer_append(out, quoted.data + 1, quoted.size - 2);
    }
    buffer_free(&quoted);
}

stock_mark stock_frame_read_mark(const char *start)
{
    const stock_mark mark = zip_frame_read_mark(start);
    return mark.format != CKPTD_NO_FORMAT ? mark : safetensors_frame_read_mark(start);
}

ckptd_code stock_frame_decode_index(ckptd_format format, const char *room, size_t room_bytes,
                                    buffer *index, ckptd_error *error)
{
    while (room_bytes > 0 && room[room_bytes - 1] == ' ') {
        room_bytes--;
    }
    if (format == CKPTD_TORCH_ZIP) {
        buffer_append(index, room, room_bytes);
        return index->failed ? error_no_memory(error) : CKPTD_OK;
    }
    buffer document = {0};
    buffer_append_text(&document, "{\"index\":\"");
    buffer_append(&document, room, room_bytes);
    buffer_append_text(&document, "\"}");
    cJSON *object = NULL;
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    in.code = document.failed
                  ? error_no_memory(error)
                  : json_parse(document.data, document.size, CKPTD_ERR_DAMAGED, &object, error);
    if (in.code == CKPTD_OK) {
        buffer_append_text(index, json_text(&in, object, "index"));
    }
    cJSON_Delete(object);
    buffer_free(&document);
    return index->failed ? error_no_memory(error) : in.code;
}

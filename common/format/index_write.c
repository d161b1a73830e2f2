#include "common/format/index.h"

#include <assert.h>
#include <inttypes.h>

#include "common/codec/chunk.h"
#include "common/format/names.h"
#include "common/tensor/tensor.h"

#define FLUSH_BYTES (256 * KIB)

void index_write_totals(const index_totals *totals, json_out *out)
{
    cJSON *object = json_add_object(out, out->root, "totals");
    json_add_count(out, object, "tensors", totals->tensors);
    json_add_count(out, object, "raw_bytes", totals->raw_bytes);
    json_add_count(out, object, "stored_bytes", totals->stored_bytes);
    json_add_count(out, object, "nan_tensors", totals->nan_tensors);
    json_add_count(out, object, "linked_bytes", totals->linked_bytes);
    if (totals->further_shards > 0) {
        json_add_count(out, object, "further_shards", totals->further_shards);
    }
}

ckptd_code index_begin(index_writer *writer, const folder *save, uint32_t rank,
                       const save_meta *meta, const char *codec, ckptd_error *error)
{
    *writer = (index_writer){.draft = FILE_CLOSED, .rank = rank};
    hash_start(&writer->hash);
    json_out out = json_begin();
    meta_write(meta, &out, out.root);
    json_add_count(&out, out.root, "rank", rank);
    json_add_text(&out, out.root, "codec", codec);
    json_end(&out, &writer->text);
    return save != NULL ? file_create_draft(save, &writer->draft, error) : CKPTD_OK;
}

static void add_numbers(buffer *text, const char *key, const uint64_t *numbers, uint32_t count)
{
    buffer_printf(text, ",\"%s\":[", key);
    for (uint32_t i = 0; i < count; i++) {
        buffer_printf(text, "%s%" PRIu64, i > 0 ? "," : "", numbers[i]);
    }
    buffer_append_text(text, "]");
}

static void end_line_if_done(index_writer *writer)
{
    if (writer->chunks_left == 0) {
        buffer_append_text(&writer->text, writer->tensor_has_nan ? ",\"nan\":true}\n" : "}\n");
        writer->totals.nan_tensors += writer->tensor_has_nan;
        writer->tensor_has_nan = false;
    }
}

void index_add_tensor(index_writer *writer, const ckptd_tensor *tensor)
{
    assert(writer->chunks_left == 0);
    buffer *text = &writer->text;
    writer->totals.tensors++;
    buffer_append_text(text, "{\"tensor\":");
    json_quote(text, tensor->name);
    if (tensor->alias_of != NULL) {
        buffer_append_text(text, ",\"alias_of\":");
        json_quote(text, tensor->alias_of);
    }
    if (tensor->alias_of == NULL || tensor_is_view(tensor)) {
        buffer_printf(text, ",\"dtype\":\"%s\"", ckptd_dtype_name(tensor->dtype));
        add_numbers(text, "shape", tensor->shape, tensor->ndim);
    }
    if (tensor_is_view(tensor)) {
        buffer_printf(text, ",\"start\":%" PRIu64, tensor->view[0]);
        add_numbers(text, "strides", tensor->view + 1, tensor->ndim);
    }
    if (tensor->alias_of != NULL) {
        buffer_append_text(text, "}\n");
        return;
    }
    if (tensor->part != CKPTD_WHOLE) {
        buffer_printf(text, ",\"part\":\"%s\"", tensor->part == CKPTD_BOX ? "box" : "range");
        add_numbers(text, "offset", tensor->part_offset, tensor_part_dims(tensor));
        add_numbers(text, "extent", tensor->part_extent, tensor_part_dims(tensor));
    }
    if (tensor_is_replica(tensor)) {
        /* Version 1 of the format requires "sample" beside "group". */
        buffer_printf(text, ",\"group\":%" PRIu64 ",\"sample\":\"\"", tensor->replica_group);
    }
    if (!tensor_is_copy(tensor)) {
        writer->opaque_count += tensor->dtype == CKPTD_BYTES;
        writer->totals.raw_bytes += tensor->size_bytes;
        writer->chunks_left = size_div_up(tensor->size_bytes, CHUNK_BYTES);
        buffer_append_text(text, writer->chunks_left > 0 ? ",\"chunks\":[" : ",\"chunks\":[]");
    }
    end_line_if_done(writer);
}

void index_add_chunk(index_writer *writer, const chunk_place *chunk, bool has_nan)
{
    assert(writer->chunks_left > 0);
    writer->chunks_left--;
    writer->tensor_has_nan |= has_nan;
    buffer_printf(&writer->text, "[%" PRIu32 ",%" PRIu64 ",%" PRIu32 ",\"%s\"]%s", chunk->pack,
                  chunk->offset, chunk->stored_bytes, hash_to_text(chunk->hash).text,
                  writer->chunks_left > 0 ? "," : "]");
    end_line_if_done(writer);
}

void index_count_further_shards(index_writer *writer, uint64_t count)
{
    assert(count <= writer->totals.tensors);
    writer->totals.tensors -= count;
    writer->totals.further_shards += count;
}

static void add_record(index_writer *writer, const file_record *record)
{
    writer->totals.stored_bytes += record->size_bytes;
    buffer_printf(&writer->text, ",\"size\":%" PRIu64 ",\"hash\":\"%s\"}\n", record->size_bytes,
                  hash_to_text(record->hash).text);
}

void index_add_file(index_writer *writer, const char *name, const file_record *record)
{
    assert(writer->chunks_left == 0);
    buffer_append_text(&writer->text, "{\"file\":");
    json_quote(&writer->text, name);
    add_record(writer, record);
}

void index_add_pack(index_writer *writer, uint32_t pack, const file_record *record, bool is_linked)
{
    assert(writer->chunks_left == 0);
    writer->totals.linked_bytes += is_linked ? record->size_bytes : 0;
    buffer_printf(&writer->text, "{\"pack\":%" PRIu32, pack);
    add_record(writer, record);
}

static void add_text(buffer *text, const char *key, const char *value)
{
    if (value != NULL && value[0] != '\0') {
        buffer_printf(text, ",\"%s\":", key);
        json_quote(text, value);
    }
}

void index_add_stock_file(index_writer *writer, const pack_line *line)
{
    assert(writer->chunks_left == 0 && line->path != NULL);
    if (line->format == CKPTD_TORCH_ZIP) {
        writer->totals.tensors -= writer->opaque_count; /* its members are none of the user's */
    }
    writer->opaque_count = 0;
    buffer_printf(&writer->text, "{\"pack\":%" PRIu32, line->number);
    add_text(&writer->text, "path", line->path);
    add_text(&writer->text, "format", stock_file_format_name(line->format));
    add_text(&writer->text, "key", line->key);
    add_text(&writer->text, "stamp", line->stamp);
    add_record(writer, &line->record);
}

static ckptd_code write_text(index_writer *writer, ckptd_error *error)
{
    buffer *text = &writer->text;
    if (text->failed) {
        return error_no_memory(error);
    }
    TRY(file_write(&writer->draft, text->data, text->size, writer->written_bytes, error));
    hash_update(&writer->hash, text->data, text->size);
    writer->written_bytes += text->size;
    buffer_consume(text, text->size);
    return CKPTD_OK;
}

ckptd_code index_flush(index_writer *writer, ckptd_error *error)
{
    if (writer->text.size < FLUSH_BYTES || writer->draft.fd < 0) {
        return CKPTD_OK;
    }
    return write_text(writer, error);
}

ckptd_code index_finish(index_writer *writer, ckptd_error *error)
{
    assert(writer->chunks_left == 0);
    json_out out = json_begin();
    index_write_totals(&writer->totals, &out);
    checksum_end(&out, &writer->hash, &writer->text);
    if (writer->draft.fd < 0) {
        return writer->text.failed ? error_no_memory(error) : CKPTD_OK;
    }
    TRY(write_text(writer, error));
    return file_publish(&writer->draft, name_index(writer->rank).text, error);
}

void index_writer_free(index_writer *writer)
{
    file_close(&writer->draft);
    buffer_free(&writer->text);
}

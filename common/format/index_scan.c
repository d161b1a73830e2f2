/* An index is read once, in order: its bytes are hashed and cut into lines, and each line goes to
 * the visitor before the checksum at the end is known to be right.
 *
 * So a visitor's failure is only kept, and the scan goes on. A wrong checksum is then reported in
 * its place, as the likelier cause. Only a failed read or an endless line ends the scan early. */
#include "common/format/index.h"

#include <string.h>

#include "common/format/names.h"
#include "common/format/required_file.h"
#include "common/format/side_edits.h"

#define READ_BYTES (64 * KIB)

index_totals index_read_totals(json_in *in, const cJSON *root)
{
    const cJSON *object = json_object(in, root, "totals");
    index_totals totals;
    totals.tensors = json_count(in, object, "tensors");
    totals.further_shards = json_count_or(in, object, "further_shards", 0);
    totals.raw_bytes = json_count(in, object, "raw_bytes");
    totals.stored_bytes = json_count(in, object, "stored_bytes");
    totals.nan_tensors = json_count_or(in, object, "nan_tensors", 0);
    totals.linked_bytes = json_count_or(in, object, "linked_bytes", 0);
    return totals;
}

/* Cuts bytes into lines. After the first failure it takes no more. */
typedef struct splitter {
    index_visitor visit;
    void *context;
    buffer line;
    size_t line_number;
    ckptd_error failure;
} splitter;

static void split(splitter *lines, const char *bytes, size_t size)
{
    ckptd_error *failure = &lines->failure;
    while (size > 0 && failure->code == CKPTD_OK) {
        const char *end = memchr(bytes, '\n', size);
        const size_t taken = end == NULL ? size : (size_t)(end - bytes) + 1;
        buffer_append(&lines->line, bytes, taken);
        bytes += taken;
        size -= taken;
        if (lines->line.failed) {
            (void)error_no_memory(failure);
        } else if (lines->line.size > INDEX_MAX_LINE_BYTES) {
            error_format(failure, CKPTD_ERR_DAMAGED, "line %zu is too long",
                         lines->line_number + 1);
        } else if (end != NULL) {
            lines->line_number++;
            failure->code =
                lines->visit(lines->context, lines->line.data, lines->line.size, failure);
            if (failure->code != CKPTD_OK) {
                error_format_prefix(failure, "line %zu", lines->line_number);
            }
            lines->line.size = 0;
        }
    }
}

static ckptd_code scan_opened(const store_object *opened, splitter *lines, file_record *found,
                              bool *is_intact, ckptd_error *error)
{
    *is_intact = false;
    if (found->size_bytes <= CHECKSUM_BYTES) {
        return CKPTD_OK;
    }
    char bytes[READ_BYTES];
    hash_stream stream;
    hash_start(&stream);
    const uint64_t body_bytes = found->size_bytes - CHECKSUM_BYTES;
    for (uint64_t at = 0; at < found->size_bytes;) {
        const size_t size =
            at < body_bytes ? size_min(sizeof bytes, body_bytes - at) : CHECKSUM_BYTES;
        TRY(store_read(opened, bytes, size, at, error));
        *is_intact = at == body_bytes && checksum_matches(bytes, hash_digest(&stream));
        hash_update(&stream, bytes, size);
        split(lines, bytes, size);
        /* That is damage whatever the checksum says, and a sparse file could go on for terabytes.
         */
        if (lines->line.size > INDEX_MAX_LINE_BYTES) {
            *error = lines->failure;
            return required_file_blame(opened, error);
        }
        at += size;
    }
    found->hash = hash_digest(&stream);
    return CKPTD_OK;
}

ckptd_code index_scan(store checkpoint, uint32_t rank, const file_record *expected,
                      index_visitor visit, void *context, file_record *found, ckptd_error *error)
{
    const short_name name = name_index(rank);
    store_object opened;
    if (expected != NULL) {
        TRY(required_file_open(checkpoint, name.text, expected->size_bytes, &opened, error));
    } else {
        TRY(required_file_open_any_size(checkpoint, name.text, &opened, error));
    }
    *found = (file_record){.size_bytes = opened.size_bytes};
    splitter lines = {.visit = visit, .context = context};
    bool is_intact = false;
    const ckptd_code code = scan_opened(&opened, &lines, found, &is_intact, error);
    buffer_free(&lines.line);
    store_close(&opened);
    TRY(code);

    if (!is_intact) {
        error_format(error, CKPTD_ERR_DAMAGED, "its checksum is wrong");
    } else if (expected != NULL && !hash_equal(expected->hash, found->hash)) {
        error_format(error, CKPTD_ERR_DAMAGED, "it is not the one that the manifest lists");
    } else if (lines.failure.code != CKPTD_OK) {
        *error = lines.failure;
    } else {
        return CKPTD_OK;
    }
    return required_file_blame(&opened, error);
}

typedef struct summarizer {
    store save;
    uint32_t rank;
    arena *memory;
    index_summary *summary;
} summarizer;

static ckptd_code check_listed_file(const summarizer *self, json_in *in, const cJSON *line,
                                    const char *name)
{
    const file_record record = checksum_read_record(in, line);
    TRY(in->code);
    store_object opened;
    if (json_find(line, "file") != NULL) {
        TRY(side_edits_open(self->save, name, record.size_bytes, &opened, in->error));
    } else {
        TRY(required_file_open(self->save, name, record.size_bytes, &opened, in->error));
    }
    store_close(&opened);
    return CKPTD_OK;
}

static ckptd_code summarize_line(void *context, const char *line, size_t length, ckptd_error *error)
{
    static const char tensor_start[] = "{\"tensor\":";
    const summarizer *self = context;
    index_summary *summary = self->summary;
    const bool first = summary->meta.ranks == 0;
    if (!first && strncmp(line, tensor_start, strlen(tensor_start)) == 0) {
        return CKPTD_OK;
    }
    cJSON *root = NULL;
    TRY(json_parse(line, length, CKPTD_ERR_DAMAGED, &root, error));
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    if (first) {
        in.code = meta_read(root, CKPTD_ERR_DAMAGED, self->memory, &summary->meta, error);
    } else if (json_find(root, "pack") != NULL) {
        const pack_line pack = pack_line_read(&in, root);
        in.code = check_listed_file(self, &in, root, pack_line_name(&pack, self->rank).text);
    } else if (json_find(root, "file") != NULL) {
        in.code = check_listed_file(self, &in, root, side_file_read_name(&in, root));
    } else if (json_find(root, "totals") != NULL) {
        summary->totals = index_read_totals(&in, root);
    }
    cJSON_Delete(root);
    return in.code;
}

ckptd_code index_summarize(store save, uint32_t rank, arena *memory, index_summary *summary,
                           ckptd_error *error)
{
    *summary = (index_summary){0};
    summarizer self = {save, rank, memory, summary};
    return index_scan(save, rank, NULL, summarize_line, &self, &summary->record, error);
}

static ckptd_code summarize_first_line(void *context, const char *line, size_t length,
                                       ckptd_error *error)
{
    const summarizer *self = context;
    return self->summary->meta.ranks == 0 ? summarize_line(context, line, length, error) : CKPTD_OK;
}

ckptd_code index_read_meta(store checkpoint, arena *memory, save_meta *meta, ckptd_error *error)
{
    *meta = (save_meta){0};
    index_summary summary = {0};
    summarizer self = {checkpoint, 0, memory, &summary};
    TRY(index_scan(checkpoint, 0, NULL, summarize_first_line, &self, &summary.record, error));
    *meta = summary.meta;
    return CKPTD_OK;
}

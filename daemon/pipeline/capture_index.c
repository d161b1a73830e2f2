/* Rank 0's index is made by a walk over the folder, in the order of the names. Each file is one of:
 *
 *     a stock file   its record gives the tensors, which are listed below the file's key
 *     a side file    small, in the folder itself, and with a name that side files may have
 *     any other      listed with its size and hash, which `verify` checks
 *
 * A stock file that nobody has touched is not read. Any other file is synced and hashed, and the
 * hash shows whether it is a stock file that was renamed or copied. Links are left as they are.
 * The index gets its name last, so a capture that has one is complete and synced. */
#include "daemon/pipeline/capture_index.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/format/required_file.h"
#include "common/format/side_file.h"
#include "common/store/posix.h"
#include "common/util/clock.h"
#include "daemon/pipeline/capture_records.h"
#include "daemon/pipeline/heartbeat.h"

#define READ_BYTES MIB

typedef struct indexer {
    index_writer index;
    const folder *capture;
    heartbeat alive;
    capture_records records;
    char *read_buffer;
    uint32_t pack_count;
    size_t entry_count;
    size_t side_count;
    uint64_t side_bytes;
    void *names; /* of the tensors so far, for tsearch; they lie in `memory` */
    arena memory;

    /* Of the stock file at hand. */
    const char *key;
    bool is_taken; /* one of its tensors would have the name of an earlier file's */
} indexer;

static int compare_names(const void *left, const void *right)
{
    return strcmp(left, right);
}

static char *name_below_key(indexer *self, const char *name)
{
    const size_t size = strlen(self->key) + strlen(name) + 2;
    char *joined = arena_alloc(&self->memory, size);
    if (joined != NULL) {
        snprintf(joined, size, "%s/%s", self->key, name);
    }
    return joined;
}

static ckptd_code try_name(void *context, json_in *in, const cJSON *object, index_entry *line)
{
    (void)object;
    indexer *self = context;
    const char *name = name_below_key(self, line->tensor.name);
    if (name == NULL) {
        return error_no_memory(in->error);
    }
    self->is_taken |=
        strlen(name) > CKPTD_MAX_NAME_BYTES || tfind(name, &self->names, compare_names) != NULL;
    return CKPTD_OK;
}

static ckptd_code add_tensor(void *context, json_in *in, const cJSON *object, index_entry *line)
{
    indexer *self = context;
    ckptd_tensor *tensor = &line->tensor;
    if (self->entry_count++ == CKPTD_MAX_TENSORS) {
        return error_set(in->error, CKPTD_ERR_LIMIT, "the files have over %d tensors",
                         CKPTD_MAX_TENSORS);
    }
    tensor->name = name_below_key(self, tensor->name);
    if (tensor->name == NULL || tsearch(tensor->name, &self->names, compare_names) == NULL ||
        (tensor->alias_of != NULL &&
         (tensor->alias_of = name_below_key(self, tensor->alias_of)) == NULL)) {
        return error_no_memory(in->error);
    }
    const cJSON *chunks = json_find(object, "chunks");
    const uint64_t chunk_count =
        tensor->alias_of != NULL ? 0 : size_div_up(tensor->size_bytes, CHUNK_BYTES);
    if ((uint64_t)cJSON_GetArraySize(chunks) != chunk_count || tensor->replicas > 0) {
        json_reject(in, "chunks", "as many as the tensor's size needs");
        return in->code;
    }
    index_add_tensor(&self->index, tensor);
    const bool has_nan = json_flag(in, object, "nan");
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, chunks) {
        const chunk_place place = index_entry_read_chunk(in, item, self->pack_count, CHUNK_BYTES);
        index_add_chunk(&self->index, &place, has_nan);
    }
    TRY(in->code);
    return index_flush(&self->index, in->error);
}

/* Two files may share a key, as a model's shards do, but not a tensor's name. The second then has
 * its path as its key, and failing that no tensors. */
static ckptd_code add_tensors(indexer *self, const capture_record *record, pack_line *line,
                              ckptd_error *error)
{
    static const index_entry_handlers trying = {.on_tensor = try_name};
    static const index_entry_handlers adding = {.on_tensor = add_tensor};
    const char *keys[] = {line->key, line->path};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        self->key = keys[i];
        self->is_taken = false;
        TRY(capture_record_read(self->capture, record->name, &trying, self, error));
        if (!self->is_taken) {
            line->key = keys[i];
            line->format = record->line.format;
            return capture_record_read(self->capture, record->name, &adding, self, error);
        }
    }
    line->key = NULL;
    return CKPTD_OK;
}

static ckptd_code on_read(void *context, const char *bytes, size_t size_bytes, uint64_t offset,
                          ckptd_error *error)
{
    (void)bytes;
    (void)size_bytes;
    (void)offset;
    (void)error;
    heartbeat_send(&((indexer *)context)->alive);
    return CKPTD_OK;
}

static ckptd_code hash_and_sync(indexer *self, const char *path, file_record *record,
                                ckptd_error *error)
{
    store_object opened;
    TRY(store_open(posix_store(self->capture), path, &opened, error));
    const file_pass pass = {
        .buffer = self->read_buffer, .read_bytes = READ_BYTES, .on_read = on_read, .context = self};
    record->size_bytes = opened.size_bytes;
    const ckptd_code code = required_file_hash(&opened, &pass, &record->hash, error);
    store_close(&opened);
    TRY(code);
    file written;
    uint64_t size_bytes = 0;
    TRY(file_open(self->capture, path, &written, &size_bytes, error));
    return file_finish(&written, error);
}

static bool fits_as_side_file(const indexer *self, const char *path, uint64_t size_bytes)
{
    ckptd_error ignored;
    return side_file_check_name(path, &ignored) == CKPTD_OK && self->side_count < CKPTD_MAX_FILES &&
           size_fits(self->side_bytes, size_bytes, CKPTD_MAX_FILE_BYTES);
}

static ckptd_code add_file(indexer *self, const char *path, const struct stat *status,
                           ckptd_error *error)
{
    pack_line line = {.number = self->pack_count, .path = path};
    const capture_record *record = capture_records_find_untouched(&self->records, path, status);
    if (record != NULL) {
        line.record = record->line.record;
    } else {
        TRY(hash_and_sync(self, path, &line.record, error));
        record = capture_records_find_contents(&self->records, &line.record);
    }
    if (record == NULL && fits_as_side_file(self, path, line.record.size_bytes)) {
        self->side_count++;
        self->side_bytes += line.record.size_bytes;
        index_add_file(&self->index, path, &line.record);
        return CKPTD_OK;
    }
    const entry_name default_key = stock_file_default_key(path);
    if (record != NULL) {
        const bool has_key = record->line.key[0] != '\0' && strcmp(record->line.path, path) == 0;
        line.key = has_key ? record->line.key : default_key.text;
        TRY(add_tensors(self, record, &line, error));
    }
    index_add_stock_file(&self->index, &line);
    self->pack_count++;
    return index_flush(&self->index, error);
}

static ckptd_code add_folder(indexer *self, const folder *parent, const char *prefix,
                             ckptd_error *error);

/* NOLINTNEXTLINE(misc-no-recursion): the length of a path bounds it. */
static ckptd_code add_child(indexer *self, const folder *parent, const char *prefix,
                            const char *name, ckptd_error *error)
{
    uint32_t rank = 0;
    if (prefix[0] == '\0' && (file_is_draft(name) || name_parse_index(name, &rank))) {
        return CKPTD_OK;
    }
    inner_path path;
    snprintf(path.text, sizeof path.text, "%s%s", prefix, name);
    struct stat status;
    TRY(stock_file_check_path(path.text, error));
    TRY(folder_stat(parent, name, &status, error));
    heartbeat_send(&self->alive);
    if (!S_ISDIR(status.st_mode)) {
        return S_ISREG(status.st_mode) ? add_file(self, path.text, &status, error) : CKPTD_OK;
    }
    folder child;
    TRY(folder_open_in(parent, name, &child, error));
    ckptd_code code = add_folder(self, &child, name_in(path.text, "").text, error);
    if (code == CKPTD_OK) {
        code = folder_sync(&child, error);
    }
    folder_close(&child);
    return code;
}

static int compare_children(const void *left, const void *right)
{
    return strcmp(((const folder_item *)left)->name, ((const folder_item *)right)->name);
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static ckptd_code add_folder(indexer *self, const folder *parent, const char *prefix,
                             ckptd_error *error)
{
    folder_items children;
    TRY(folder_list(parent, &children, error));
    if (children.count > 1) {
        qsort(children.items, children.count, sizeof *children.items, compare_children);
    }
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        code = add_child(self, parent, prefix, children.items[i].name, error);
    }
    folder_items_free(&children);
    return code;
}

static ckptd_code add_all(indexer *self, ckptd_error *error)
{
    self->read_buffer = malloc(READ_BYTES);
    if (self->read_buffer == NULL) {
        return error_no_memory(error);
    }
    TRY(capture_records_read(self->capture, &self->records, error));
    TRY(add_folder(self, self->capture, "", error));
    if (self->pack_count + self->side_count == 0) {
        return error_set(error, CKPTD_ERR_INVALID, "no file was written into the capture's folder");
    }
    return CKPTD_OK;
}

static void keep_name(void *name)
{
    (void)name;
}

ckptd_code capture_index_write(const folder *capture, uint32_t rank, const save_meta *meta,
                               _Atomic uint64_t *heartbeats, ckptd_error *error)
{
    struct stat status;
    ckptd_code code = folder_stat(capture, name_index(rank).text, &status, error);
    if (code != CKPTD_ERR_NOT_FOUND) {
        return code;
    }
    indexer self = {.capture = capture, .alive = {heartbeats, &self.index.draft, clock_ms()}};
    code = index_begin(&self.index, capture, rank, meta, "none", error);
    if (code == CKPTD_OK && rank == 0) {
        code = add_all(&self, error);
    }
    if (code == CKPTD_OK) {
        code = index_finish(&self.index, error);
    }
    index_writer_free(&self.index);
    capture_records_free(&self.records);
    tdestroy(self.names, keep_name);
    arena_free(&self.memory);
    free(self.read_buffer);
    return code;
}

#include "common/format/stock_file.h"

#include <assert.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "common/fs/file.h"
#include "common/store/store.h"
#include "common/tensor/tensor.h"
#include "common/util/size.h"
#include "common/util/text.h"

static_assert(CKPTD_MAX_PATH_BYTES == NAME_MAX, "a path fits an entry_name and a store's key");

static const char *const format_names[] = {
    [CKPTD_SAFETENSORS] = "safetensors", [CKPTD_TORCH_ZIP] = "torch"};

const char *stock_file_format_name(uint64_t format)
{
    return format < COUNT_OF(format_names) ? format_names[format] : NULL;
}

ckptd_format stock_file_read_format(json_in *in, const cJSON *object)
{
    if (json_find(object, "format") == NULL) {
        return CKPTD_NO_FORMAT;
    }
    const char *name = json_text(in, object, "format");
    for (size_t format = CKPTD_SAFETENSORS; format < COUNT_OF(format_names); format++) {
        if (strcmp(name, format_names[format]) == 0) {
            return (ckptd_format)format;
        }
    }
    if (in->code == CKPTD_OK) {
        in->code =
            error_set(in->error, CKPTD_ERR_UNSUPPORTED,
                      "ckptd " CKPTD_VERSION " does not know the format '%.64s': upgrade it", name);
    }
    return CKPTD_NO_FORMAT;
}

ckptd_code stock_file_check_path(const char *path, ckptd_error *error)
{
    if (!store_key_is_path(path) || !text_is_utf8(path, strlen(path))) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "'%.300s' is not a path below the checkpoint, in UTF-8 and of at most %d "
                         "bytes",
                         path, CKPTD_MAX_PATH_BYTES);
    }
    uint32_t rank = 0;
    if (strcmp(path, NAME_MANIFEST) == 0 || name_parse_index(path, &rank) || file_is_draft(path)) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "a checkpoint cannot hold a file called '%s', since ckptd uses that "
                         "name; put it in a subfolder",
                         path);
    }
    return CKPTD_OK;
}

ckptd_code stock_file_check_key(const char *key, ckptd_error *error)
{
    if (key[0] == '\0' || strlen(key) > CKPTD_MAX_PATH_BYTES || !text_is_utf8(key, strlen(key))) {
        return error_set(error, CKPTD_ERR_INVALID, "the key '%.300s' is not 1 to %d bytes of UTF-8",
                         key, CKPTD_MAX_PATH_BYTES);
    }
    return CKPTD_OK;
}

static const char *find_fault(ckptd_format format, const ckptd_tensor *tensor)
{
    if (tensor->part != CKPTD_WHOLE || tensor_is_replica(tensor)) {
        return "a stock file holds no shard and no replica";
    }
    if (format == CKPTD_SAFETENSORS && tensor_is_view(tensor)) {
        return "safetensors has no views";
    }
    if (format == CKPTD_SAFETENSORS && strcmp(tensor->name, "__metadata__") == 0) {
        return "safetensors uses that name itself";
    }
    const char *prefix = STOCK_FILE_MEMBER_PREFIX;
    if (format == CKPTD_TORCH_ZIP && tensor->alias_of == NULL &&
        (tensor->dtype == CKPTD_BYTES) != (strncmp(tensor->name, prefix, strlen(prefix)) == 0)) {
        return "in a zip, the opaque entries and no others are called \"%zip/...\"";
    }
    return NULL;
}

ckptd_code stock_file_check_tensors(ckptd_format format, const ckptd_tensor *tensors, size_t count,
                                    ckptd_error *error)
{
    if (format == CKPTD_TORCH_ZIP && (count == 0 || tensors[0].alias_of != NULL ||
                                      strcmp(tensors[0].name, STOCK_FILE_PICKLE) != 0)) {
        return error_set(error, CKPTD_ERR_INVALID, "the first entry of a zip must be '%s'",
                         STOCK_FILE_PICKLE);
    }
    for (size_t i = 0; i < count; i++) {
        const char *fault = find_fault(format, &tensors[i]);
        if (fault != NULL) {
            return error_set(error, CKPTD_ERR_INVALID, "tensor '%s': %s", tensors[i].name, fault);
        }
    }
    return CKPTD_OK;
}

bool stock_file_is_member(const ckptd_entry *entry)
{
    return entry->file_format == CKPTD_TORCH_ZIP && entry->dtype == CKPTD_BYTES;
}

/* A "%" in a key is escaped, so no key path holds the prefix. */
bool stock_file_is_bare_storage(const ckptd_entry *entry)
{
    return entry->file_format == CKPTD_TORCH_ZIP &&
           strstr(entry->name, STOCK_FILE_STORAGE_PREFIX) != NULL;
}

entry_name stock_file_default_key(const char *path)
{
    static const char shard[] = "-00001-of-00002";
    entry_name key = name_entry(path);
    char *slash = strrchr(key.text, '/');
    char *name = slash != NULL ? slash + 1 : key.text;
    char *dot = strrchr(name, '.');
    if (dot != NULL && dot != name) {
        *dot = '\0';
    }
    if (fnmatch("?*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]", name, 0) == 0) {
        name[strlen(name) - strlen(shard)] = '\0';
    }
    return key;
}

short_name stock_file_stamp(const struct stat *status)
{
    short_name stamp;
    snprintf(stamp.text, sizeof stamp.text, "%jx:%jx:%jx.%lx", (uintmax_t)status->st_ino,
             (uintmax_t)status->st_size, (uintmax_t)status->st_mtim.tv_sec,
             (unsigned long)status->st_mtim.tv_nsec);
    return stamp;
}

pack_line pack_line_read(json_in *in, const cJSON *object)
{
    pack_line line = {.number = (uint32_t)json_count(in, object, "pack"),
                      .record = checksum_read_record(in, object),
                      .key = "",
                      .stamp = ""};
    if (json_find(object, "path") == NULL) {
        return line;
    }
    line.path = json_text(in, object, "path");
    ckptd_error ignored;
    if (stock_file_check_path(line.path, &ignored) != CKPTD_OK) {
        json_reject(in, "path", "a path below the checkpoint");
    }
    line.format = stock_file_read_format(in, object);
    if (json_find(object, "key") != NULL) {
        line.key = json_text(in, object, "key");
    }
    if (json_find(object, "stamp") != NULL) {
        line.stamp = json_text(in, object, "stamp");
    }
    return line;
}

entry_name pack_line_name(const pack_line *line, uint32_t rank)
{
    return name_entry(line->path != NULL ? line->path : name_pack(rank, line->number).text);
}

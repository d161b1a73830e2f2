#include "client/cli/checkpoint/safetensors_model.h"

#include <fnmatch.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/output.h"
#include "common/fs/folder.h"
#include "common/interop/foreign_formats.h"
#include "common/util/json.h"
#include "common/util/size.h"

#define SHARD_PATTERN "*-[0-9]*-of-[0-9]*.safetensors"
#define AGAIN ". Download or save it again"

enum { NAMES_SHOWN = 8 };

static bool matches(const char *pattern, const char *name)
{
    return fnmatch(pattern, name, FNM_PERIOD) == 0;
}

const char *safetensors_model_last_part(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash != NULL ? slash + 1 : path;
}

const char *safetensors_model_path(bundle *opened, const char *name)
{
    const size_t length = strlen(opened->folder);
    const size_t size = length + strlen(name) + sizeof "/";
    char *path = output_allocated(arena_alloc(&opened->memory, size));
    snprintf(path, size, "%s%s%s", opened->folder, opened->folder[length - 1] == '/' ? "" : "/",
             name);
    return path;
}

/* The first pattern that fits any name decides, so the order is that of from_pretrained. */
static ckptd_code choose_among(bundle *opened, const folder_items *list, ckptd_error *error)
{
    static const char *const patterns[] = {"model.safetensors", "model.safetensors.index.json",
                                           "*.safetensors.index.json", SHARD_PATTERN,
                                           "*.safetensors"};
    for (size_t p = 0; p < COUNT_OF(patterns); p++) {
        size_t count = 0;
        error_format(error, CKPTD_ERR_INVALID, "%s holds", opened->folder);
        for (size_t i = 0; i < list->count; i++) {
            if (matches(patterns[p], list->items[i].name) && ++count <= NAMES_SHOWN) {
                opened->path = safetensors_model_path(opened, list->items[i].name);
                error_format_suffix(error, " %s,", list->items[i].name);
            }
        }
        if (count > 0 && strcmp(patterns[p], SHARD_PATTERN) == 0) {
            return error_suffix(error, " but no index of these shards: download "
                                       "model.safetensors.index.json too");
        }
        if (count > 0) {
            return count == 1 ? CKPTD_OK : error_suffix(error, " so name the one to import");
        }
    }
    TRY(foreign_formats_refuse_import(opened->folder, error));
    error_format(error, CKPTD_ERR_NOT_FOUND, "%s holds no safetensors file", opened->folder);
    foreign_formats_mention(opened->folder, error);
    return error_code(error);
}

static ckptd_code locate(const char *path, bundle *opened, ckptd_error *error)
{
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISDIR(status.st_mode)) {
        opened->path = path;
        if (matches("*.json", safetensors_model_last_part(path)) ||
            matches("*model.safetensors", safetensors_model_last_part(path))) {
            opened->folder = dirname(output_allocated(arena_strdup(&opened->memory, path)));
        }
        return CKPTD_OK;
    }
    opened->folder = path;
    opened->is_folder = true;
    folder top;
    TRY(folder_open(path, &top, error));
    folder_items list;
    ckptd_code code = folder_list(&top, &list, error);
    folder_close(&top);
    if (code == CKPTD_OK) {
        code = choose_among(opened, &list, error);
        folder_items_free(&list);
    }
    return code;
}

static ckptd_code blame(const char *path, ckptd_error *error)
{
    if (error->code != CKPTD_ERR_DAMAGED) {
        return error_prefix(error, "%s", path);
    }
    error_format_prefix(error, "%s is not a valid safetensors file", path);
    return error_suffix(error, AGAIN);
}

static ckptd_code read_header(safetensors_model_file *file, ckptd_error *error)
{
    const input *source = &file->source;
    unsigned char start[SAFETENSORS_PREFIX_BYTES + 1];
    TRY(input_file_read(source, start, size_min(sizeof start, source->size_bytes), 0, error));
    uint64_t length = 0;
    if (safetensors_measure_header(start, source->size_bytes, &length, error) != CKPTD_OK) {
        TRY(foreign_formats_refuse_import(source->path, error));
        return blame(source->path, error);
    }
    file->data_offset = SAFETENSORS_PREFIX_BYTES + length;
    char *text = output_allocated(malloc(length + 1));
    ckptd_code code = input_file_read(source, text, length, SAFETENSORS_PREFIX_BYTES, error);
    if (code == CKPTD_OK &&
        safetensors_parse_header(text, length, source->size_bytes - file->data_offset,
                                 &file->header, error) != CKPTD_OK) {
        code = blame(source->path, error);
    }
    free(text);
    return code;
}

static ckptd_code add_file(bundle *opened, const char *path, ckptd_error *error)
{
    if (!array_push(&opened->files, (safetensors_model_file){0})) {
        return error_no_memory(error);
    }
    safetensors_model_file *file = &opened->files.items[opened->files.count - 1];
    TRY(input_file_open(path, &file->source, error));
    return read_header(file, error);
}

static ckptd_code gather(bundle *opened, ckptd_error *error)
{
    for (size_t f = 0; f < opened->files.count; f++) {
        const safetensors_model_file *file = &opened->files.items[f];
        for (size_t i = 0; i < file->header.tensors.count; i++) {
            const safetensors_item *item = &file->header.tensors.items[i];
            if (!array_push(&opened->tensors,
                            ((safetensors_model_tensor){item->name, file, item}))) {
                return error_no_memory(error);
            }
        }
    }
    if (opened->tensors.count == 0) {
        return error_set(error, CKPTD_ERR_INVALID, "%s holds no tensor", opened->path);
    }
    if (name_map_build(&opened->names, &opened->tensors.items->name,
                       sizeof(safetensors_model_tensor), opened->tensors.count, CKPTD_ERR_DAMAGED,
                       error) != CKPTD_OK) {
        error_format_prefix(error, "the shards of %s do not belong together", opened->path);
        return error_suffix(error, ". Download or save them again");
    }
    return CKPTD_OK;
}

static bool has_shard(const bundle *opened, const char *name)
{
    for (size_t i = opened->files.count; i-- > 0;) {
        if (strcmp(safetensors_model_last_part(opened->files.items[i].source.path), name) == 0) {
            return true;
        }
    }
    return false;
}

static ckptd_code add_shards(bundle *opened, const cJSON *map, ckptd_error *error)
{
    for (const cJSON *entry = map->child; entry != NULL; entry = entry->next) {
        const char *name = cJSON_GetStringValue(entry);
        if (name == NULL || name[0] == '\0' || strchr(name, '/') != NULL) {
            return error_set(error, CKPTD_ERR_DAMAGED,
                             "%s must give, for '%.200s', the plain name of a file beside it",
                             opened->path, entry->string);
        }
        if (!has_shard(opened, name) &&
            add_file(opened, safetensors_model_path(opened, name), error) != CKPTD_OK) {
            return error->code == CKPTD_ERR_NOT_FOUND
                       ? error_suffix(error,
                                      ". This shard is missing, though %s names it: "
                                      "download it too",
                                      safetensors_model_last_part(opened->path))
                       : error_code(error);
        }
    }
    return CKPTD_OK;
}

static ckptd_code check_index(const bundle *opened, const cJSON *map, ckptd_error *error)
{
    size_t listed = 0;
    for (const cJSON *entry = map->child; entry != NULL; entry = entry->next, listed++) {
        const size_t at = name_map_find(&opened->names, entry->string);
        if (at == NAME_MAP_ABSENT ||
            strcmp(safetensors_model_last_part(opened->tensors.items[at].file->source.path),
                   entry->valuestring) != 0) {
            return error_set(error, CKPTD_ERR_DAMAGED,
                             "%s puts '%.200s' in %s, which does not hold it. Download or save "
                             "the index and its shards again",
                             opened->path, entry->string, entry->valuestring);
        }
    }
    if (listed < opened->tensors.count) {
        output_complain_of("%s leaves out %zu of its shards' tensors; they are imported too, as "
                           "from_pretrained would load them",
                           opened->path, opened->tensors.count - listed);
    }
    return CKPTD_OK;
}

static ckptd_code open_sharded(bundle *opened, ckptd_error *error)
{
    const char *text = NULL;
    uint64_t length = 0;
    TRY(input_file_load(opened->path, SAFETENSORS_MAX_HEADER_BYTES, &opened->memory, &text, &length,
                        error));
    cJSON *root = NULL;
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    in.code = json_parse_large(text, length, CKPTD_ERR_DAMAGED, &root, error);
    const cJSON *map = json_object(&in, root, "weight_map");
    if (map == NULL) {
        cJSON_Delete(root);
        TRY(foreign_formats_refuse_import(opened->path, error));
        error_format_prefix(error, "%s is not a valid index of safetensors shards", opened->path);
        return error_suffix(error, ". Correct it, or download it again");
    }
    ckptd_code code = add_shards(opened, map, error);
    code = code == CKPTD_OK ? gather(opened, error) : code;
    code = code == CKPTD_OK ? check_index(opened, map, error) : code;
    cJSON_Delete(root);
    return code;
}

static int compare_ties(const void *left, const void *right)
{
    const safetensors_model_tie *a = left;
    const safetensors_model_tie *b = right;
    const int order = strcmp(a->name, b->name);
    return order != 0 ? order : COMPARE(a->target, b->target);
}

/* safetensors' save_model notes each name that it drops, with the name that it keeps. Every shard
 * may repeat the note. */
static ckptd_code find_ties(bundle *opened, ckptd_error *error)
{
    for (size_t f = 0; f < opened->files.count; f++) {
        const safetensors_header *header = &opened->files.items[f].header;
        for (size_t i = 0; i < header->metadata.count; i++) {
            const safetensors_pair *pair = &header->metadata.items[i];
            const safetensors_model_tie tie = {pair->key,
                                               name_map_find(&opened->names, pair->value)};
            if (tie.target != NAME_MAP_ABSENT && strcmp(tie.name, "format") != 0 &&
                name_map_find(&opened->names, tie.name) == NAME_MAP_ABSENT &&
                !array_push(&opened->ties, tie)) {
                return error_no_memory(error);
            }
        }
    }
    safetensors_model_tie *ties = opened->ties.items;
    if (opened->ties.count > 1) {
        qsort(ties, opened->ties.count, sizeof *ties, compare_ties);
        size_t kept = 1;
        for (size_t i = 1; i < opened->ties.count; i++) {
            if (strcmp(ties[i].name, ties[kept - 1].name) != 0) {
                ties[kept++] = ties[i];
            }
        }
        opened->ties.count = kept;
    }
    return CKPTD_OK;
}

ckptd_code safetensors_model_open(const char *path, bundle *opened, ckptd_error *error)
{
    *opened = (bundle){0};
    TRY(locate(path, opened, error));
    if (matches("*.json", safetensors_model_last_part(opened->path))) {
        TRY(open_sharded(opened, error));
    } else {
        TRY(add_file(opened, opened->path, error));
        TRY(gather(opened, error));
    }
    if (matches(SHARD_PATTERN, safetensors_model_last_part(opened->path))) {
        output_complain_of("%s is only one shard; name its folder to import the whole model", path);
    }
    return find_ties(opened, error);
}

ckptd_code safetensors_model_read(const bundle *opened, size_t index, uint64_t offset, void *target,
                                  uint64_t size_bytes, ckptd_error *error)
{
    const safetensors_model_tensor *tensor = &opened->tensors.items[index];
    return input_file_read(&tensor->file->source, target, size_bytes,
                           tensor->file->data_offset + tensor->item->offset + offset, error);
}

void safetensors_model_close(bundle *opened)
{
    for (size_t i = 0; i < opened->files.count; i++) {
        input_file_close(&opened->files.items[i].source);
        safetensors_free_header(&opened->files.items[i].header);
    }
    free(opened->files.items);
    free(opened->tensors.items);
    free(opened->ties.items);
    name_map_free(&opened->names);
    arena_free(&opened->memory);
}

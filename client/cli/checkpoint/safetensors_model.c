/* Opening finds the weights' file or index, opens each shard and parses its header, maps the names
 * to tensors, and notes the names that are tied. The files stay open for the reads that follow.
 *
 * The files are untrusted, and often half downloaded. Each refusal names the file and the remedy,
 * or the other tool's format if it is one that we know. What was opened by then is left in the
 * model, for safetensors_model_close. */
#include "client/cli/checkpoint/safetensors_model.h"

#include <assert.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/alloc.h"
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

const char *safetensors_model_path(safetensors_model *model, const char *name)
{
    assert(model->folder != NULL);
    const size_t length = strlen(model->folder);
    const size_t size = length + strlen(name) + sizeof "/";
    char *path = alloc_check(arena_alloc(&model->memory, size));
    snprintf(path, size, "%s%s%s", model->folder, model->folder[length - 1] == '/' ? "" : "/",
             name);
    return path;
}

/* The first pattern that fits any name decides, so the order is that of from_pretrained. */
static ckptd_code choose_weights_file(safetensors_model *model, const folder_items *list,
                                      ckptd_error *error)
{
    static const char *const patterns[] = {"model.safetensors", "model.safetensors.index.json",
                                           "*.safetensors.index.json", SHARD_PATTERN,
                                           "*.safetensors"};
    for (size_t p = 0; p < COUNT_OF(patterns); p++) {
        size_t count = 0;
        error_format(error, CKPTD_ERR_INVALID, "%s holds", model->folder);
        for (size_t i = 0; i < list->count; i++) {
            if (matches(patterns[p], list->items[i].name) && ++count <= NAMES_SHOWN) {
                model->path = safetensors_model_path(model, list->items[i].name);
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
    TRY(foreign_formats_refuse_import(model->folder, error));
    error_format(error, CKPTD_ERR_NOT_FOUND, "%s holds no safetensors file", model->folder);
    foreign_formats_mention(model->folder, error);
    return error_code(error);
}

static ckptd_code locate(const char *path, safetensors_model *model, ckptd_error *error)
{
    struct stat status;
    if (folder_stat_path(path, &status, error) != CKPTD_OK || !S_ISDIR(status.st_mode)) {
        model->path = path;
        if (matches("*.json", safetensors_model_last_part(path)) ||
            matches("*model.safetensors", safetensors_model_last_part(path))) {
            model->folder = dirname(alloc_check(arena_strdup(&model->memory, path)));
        }
        return CKPTD_OK;
    }
    model->folder = path;
    model->is_folder = true;
    folder top;
    TRY(folder_open(path, &top, error));
    folder_items list;
    ckptd_code code = folder_list(&top, &list, error);
    folder_close(&top);
    if (code == CKPTD_OK) {
        code = choose_weights_file(model, &list, error);
        folder_items_free(&list);
    }
    return code;
}

static ckptd_code explain_bad_file(const char *path, ckptd_error *error)
{
    if (error->code != CKPTD_ERR_DAMAGED) {
        return error_prefix(error, "%s", path);
    }
    error_format_prefix(error, "%s is not a valid safetensors file", path);
    return error_suffix(error, AGAIN);
}

static ckptd_code read_header(safetensors_model_file *file, ckptd_error *error)
{
    const input_file *source = &file->source;
    unsigned char start[SAFETENSORS_PREFIX_BYTES + 1];
    TRY(input_file_read(source, start, size_min(sizeof start, source->size_bytes), 0, error));
    uint64_t length = 0;
    if (safetensors_measure_header(start, source->size_bytes, &length, error) != CKPTD_OK) {
        TRY(foreign_formats_refuse_import(source->path, error));
        return explain_bad_file(source->path, error);
    }
    file->data_offset = SAFETENSORS_PREFIX_BYTES + length;
    char *text = alloc_check(malloc(length + 1));
    ckptd_code code = input_file_read(source, text, length, SAFETENSORS_PREFIX_BYTES, error);
    if (code == CKPTD_OK &&
        safetensors_parse_header(text, length, source->size_bytes - file->data_offset,
                                 &file->header, error) != CKPTD_OK) {
        code = explain_bad_file(source->path, error);
    }
    free(text);
    return code;
}

static ckptd_code add_file(safetensors_model *model, const char *path, ckptd_error *error)
{
    alloc_push(&model->files, (safetensors_model_file){0});
    safetensors_model_file *file = &model->files.items[model->files.count - 1];
    TRY(input_file_open(path, &file->source, error));
    return read_header(file, error);
}

static ckptd_code index_tensors(safetensors_model *model, ckptd_error *error)
{
    for (size_t f = 0; f < model->files.count; f++) {
        const safetensors_model_file *file = &model->files.items[f];
        for (size_t i = 0; i < file->header.tensors.count; i++) {
            const safetensors_item *item = &file->header.tensors.items[i];
            alloc_push(&model->tensors, ((safetensors_model_tensor){item->name, file, item}));
        }
    }
    if (model->tensors.count == 0) {
        return error_set(error, CKPTD_ERR_INVALID, "%s holds no tensor", model->path);
    }
    if (name_map_build(&model->names, &model->tensors.items->name, sizeof(safetensors_model_tensor),
                       model->tensors.count, CKPTD_ERR_DAMAGED, error) != CKPTD_OK) {
        error_format_prefix(error, "the shards of %s do not belong together", model->path);
        return error_suffix(error, ". Download or save them again");
    }
    return CKPTD_OK;
}

static bool has_shard(const safetensors_model *model, const char *name)
{
    for (size_t i = model->files.count; i-- > 0;) {
        if (strcmp(safetensors_model_last_part(model->files.items[i].source.path), name) == 0) {
            return true;
        }
    }
    return false;
}

static ckptd_code add_shards(safetensors_model *model, const cJSON *map, ckptd_error *error)
{
    for (const cJSON *entry = map->child; entry != NULL; entry = entry->next) {
        const char *name = cJSON_GetStringValue(entry);
        if (name == NULL || name[0] == '\0' || strchr(name, '/') != NULL) {
            return error_set(error, CKPTD_ERR_DAMAGED,
                             "%s must give, for '%.200s', the plain name of a file beside it",
                             model->path, entry->string);
        }
        if (has_shard(model, name)) {
            continue;
        }
        const ckptd_code code = add_file(model, safetensors_model_path(model, name), error);
        if (code == CKPTD_ERR_NOT_FOUND) {
            return error_suffix(error,
                                ". This shard is missing, though %s names it: download it too",
                                safetensors_model_last_part(model->path));
        }
        TRY(code);
    }
    return CKPTD_OK;
}

static ckptd_code check_index(const safetensors_model *model, const cJSON *map, ckptd_error *error)
{
    size_t listed = 0;
    for (const cJSON *entry = map->child; entry != NULL; entry = entry->next, listed++) {
        const size_t at = name_map_find(&model->names, entry->string);
        if (at == NAME_MAP_ABSENT ||
            strcmp(safetensors_model_last_part(model->tensors.items[at].file->source.path),
                   entry->valuestring) != 0) {
            return error_set(error, CKPTD_ERR_DAMAGED,
                             "%s puts '%.200s' in %s, which does not hold it. Download or save "
                             "the index and its shards again",
                             model->path, entry->string, entry->valuestring);
        }
    }
    if (listed < model->tensors.count) {
        output_diagnostic("%s leaves out %zu of its shards' tensors; they are imported too, as "
                          "from_pretrained would load them",
                          model->path, model->tensors.count - listed);
    }
    return CKPTD_OK;
}

static ckptd_code open_shards(safetensors_model *model, const cJSON *map, ckptd_error *error)
{
    TRY(add_shards(model, map, error));
    TRY(index_tensors(model, error));
    return check_index(model, map, error);
}

static ckptd_code open_index(safetensors_model *model, ckptd_error *error)
{
    const char *text = NULL;
    uint64_t length = 0;
    TRY(input_file_load(model->path, SAFETENSORS_MAX_HEADER_BYTES, &model->memory, &text, &length,
                        error));
    cJSON *root = NULL;
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    in.code = json_parse_large(text, length, CKPTD_ERR_DAMAGED, &root, error);
    const cJSON *map = json_object(&in, root, "weight_map");
    if (map == NULL) {
        cJSON_Delete(root);
        TRY(foreign_formats_refuse_import(model->path, error));
        error_format_prefix(error, "%s is not a valid index of safetensors shards", model->path);
        return error_suffix(error, ". Correct it, or download it again");
    }
    const ckptd_code code = open_shards(model, map, error);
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
static void find_ties(safetensors_model *model)
{
    for (size_t f = 0; f < model->files.count; f++) {
        const safetensors_header *header = &model->files.items[f].header;
        for (size_t i = 0; i < header->metadata.count; i++) {
            const safetensors_pair *pair = &header->metadata.items[i];
            const safetensors_model_tie tie = {pair->key,
                                               name_map_find(&model->names, pair->value)};
            if (tie.target != NAME_MAP_ABSENT && strcmp(tie.name, "format") != 0 &&
                name_map_find(&model->names, tie.name) == NAME_MAP_ABSENT) {
                alloc_push(&model->ties, tie);
            }
        }
    }
    safetensors_model_tie *ties = model->ties.items;
    if (model->ties.count > 1) {
        qsort(ties, model->ties.count, sizeof *ties, compare_ties);
        size_t kept = 1;
        for (size_t i = 1; i < model->ties.count; i++) {
            if (strcmp(ties[i].name, ties[kept - 1].name) != 0) {
                ties[kept++] = ties[i];
            }
        }
        model->ties.count = kept;
    }
}

ckptd_code safetensors_model_open(const char *path, safetensors_model *model, ckptd_error *error)
{
    *model = (safetensors_model){0};
    TRY(locate(path, model, error));
    if (matches("*.json", safetensors_model_last_part(model->path))) {
        TRY(open_index(model, error));
    } else {
        TRY(add_file(model, model->path, error));
        TRY(index_tensors(model, error));
    }
    if (matches(SHARD_PATTERN, safetensors_model_last_part(model->path))) {
        output_diagnostic("%s is only one shard; name its folder to import the whole model", path);
    }
    find_ties(model);
    return CKPTD_OK;
}

ckptd_code safetensors_model_read(const safetensors_model *model, size_t index, uint64_t offset,
                                  void *target, uint64_t size_bytes, ckptd_error *error)
{
    assert(index < model->tensors.count);
    const safetensors_model_tensor *tensor = &model->tensors.items[index];
    assert(offset + size_bytes <= tensor->item->size_bytes);
    return input_file_read(&tensor->file->source, target, size_bytes,
                           tensor->file->data_offset + tensor->item->offset + offset, error);
}

void safetensors_model_close(safetensors_model *model)
{
    for (size_t i = 0; i < model->files.count; i++) {
        input_file_close(&model->files.items[i].source);
        safetensors_free_header(&model->files.items[i].header);
    }
    free(model->files.items);
    free(model->tensors.items);
    free(model->ties.items);
    name_map_free(&model->names);
    arena_free(&model->memory);
}

#include "client/cli/checkpoint/extra_files.h"

#include <assert.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/alloc.h"
#include "client/cli/ui/output.h"
#include "common/format/names.h"
#include "common/fs/folder.h"
#include "common/interop/key_path.h"
#include "common/interop/model_folder.h"
#include "common/util/size.h"

#define ADAPTER_CONFIG "adapter_config.json"
#define ADAPTER_WEIGHTS "adapter_model.safetensors"
#define OTHER_WEIGHTS "it holds other weights, or the same ones in another format"
#define OTHER_ADAPTER "to import the adapter, name its " ADAPTER_WEIGHTS
#define NO_PART "it is no part of the model"

/* Its entry's name must fit, even if every byte is spelled as three. */
enum { MAX_PATH_BYTES = CKPTD_MAX_NAME_BYTES / 4 };

/* Paths from the top of the folder. */
static const struct {
    const char *pattern;
    const char *reason;
} skipped[] = {
    {"adapter_model.*", OTHER_ADAPTER},
    {ADAPTER_CONFIG, OTHER_ADAPTER},
    {"model.safetensors.index.json", OTHER_WEIGHTS},
    {"model-[0-9]*-of-[0-9]*.safetensors", OTHER_WEIGHTS},
    {"pytorch_model*.bin*", OTHER_WEIGHTS},
    {"tf_model*.h5*", OTHER_WEIGHTS},
    {"flax_model*.msgpack*", OTHER_WEIGHTS},
    {"checkpoint-[0-9]*", "it is a Trainer's checkpoint"},
    {".git", NO_PART},
    {".cache", NO_PART},
    {".ckptd-export-*", NO_PART},
};

static bool is_adapter(const safetensors_model *source)
{
    return fnmatch("*" ADAPTER_WEIGHTS, source->path, 0) == 0;
}

static bool exists(safetensors_model *source, const char *path)
{
    return input_file_exists(safetensors_model_path(source, path));
}

static const char *join(safetensors_model *source, const char *parent, const char *name)
{
    return alloc_check(key_join(&source->memory, parent, name));
}

static void leave_out(safetensors_model *source, const char *path, const char *reason)
{
    output_diagnostic("%s is left out: %s", safetensors_model_path(source, path), reason);
}

/* The weights are of use without it, so a file that cannot be opened does not end the import. */
static void attach(safetensors_model *source, extra_files *extras, const char *path)
{
    ckptd_error error;
    attachment next = {.path = path};
    if (input_file_open(safetensors_model_path(source, path), &next.source, &error) != CKPTD_OK) {
        output_diagnostic("%s; it is left out", error.message);
        return;
    }
    input_file_close(&next.source);
    alloc_push(&extras->attachments, next);
}

static ckptd_code add_side_file(safetensors_model *source, extra_files *extras, const char *name,
                                ckptd_error *error)
{
    const char *data = NULL;
    uint64_t size_bytes = 0;
    const ckptd_code code = input_file_load(safetensors_model_path(source, name),
                                            CKPTD_MAX_FILE_BYTES - extras->file_bytes,
                                            &source->memory, &data, &size_bytes, error);
    if (code == CKPTD_ERR_LIMIT) {
        attach(source, extras, name);
        return CKPTD_OK;
    }
    TRY(code);
    assert(extras->file_count < CKPTD_MAX_FILES);
    extras->files[extras->file_count++] = (ckptd_file){name, data, size_bytes};
    extras->file_bytes += size_bytes;
    return CKPTD_OK;
}

/* An adapter may lie beside its base. With the adapter's config, the base would be exported as an
 * adapter. And an adapter is exported without a side file called config.json. */
static bool is_side_file(safetensors_model *source, const char *name)
{
    if (strcmp(name, ADAPTER_CONFIG) == 0) {
        return is_adapter(source);
    }
    if (strcmp(name, "config.json") == 0 && source->is_folder && is_adapter(source)) {
        return !exists(source, ADAPTER_CONFIG);
    }
    const char *known = NULL;
    for (size_t i = 0; (known = model_folder_side_file(i)) != NULL && strcmp(known, name) != 0;
         i++) {
    }
    return known != NULL;
}

static bool is_weights(const safetensors_model *source, const char *path)
{
    bool is_found = strcmp(safetensors_model_last_part(source->path), path) == 0;
    for (size_t i = 0; i < source->files.count; i++) {
        is_found |=
            strcmp(safetensors_model_last_part(source->files.items[i].source.path), path) == 0;
    }
    return is_found;
}

/* NULL if it is to be taken. */
static const char *reason_to_skip(safetensors_model *source, const char *path,
                                  const folder_item *item)
{
    for (size_t i = 0; i < COUNT_OF(skipped); i++) {
        if (fnmatch(skipped[i].pattern, path, FNM_PATHNAME) == 0) {
            return skipped[i].reason;
        }
    }
    if (strlen(path) > MAX_PATH_BYTES) {
        return "its path is too long";
    }
    if (item->is_link && exists(source, join(source, path, "."))) {
        return "it is a link to a folder; copy the model with `cp -rL` to take that along";
    }
    if (item->is_folder && (exists(source, join(source, path, NAME_PENDING)) ||
                            exists(source, join(source, path, name_index(0).text)))) {
        return "it holds ckptd's checkpoints";
    }
    return NULL;
}

static int compare_items(const void *left, const void *right)
{
    return strcmp(((const folder_item *)left)->name, ((const folder_item *)right)->name);
}

static ckptd_code list_sorted(const char *path, folder_items *list, ckptd_error *error)
{
    folder opened;
    TRY(folder_open(path, &opened, error));
    const ckptd_code code = folder_list(&opened, list, error);
    folder_close(&opened);
    if (code == CKPTD_OK && list->count > 1) {
        qsort(list->items, list->count, sizeof *list->items, compare_items);
    }
    return code;
}

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than MAX_PATH_BYTES allows */
static void walk(safetensors_model *source, extra_files *extras, const char *below)
{
    ckptd_error error;
    folder_items list;
    if (list_sorted(safetensors_model_path(source, below), &list, &error) != CKPTD_OK) {
        output_diagnostic("%s; it is left out", error.message);
        return;
    }
    if (list.count == 0) {
        const attachment empty_folder = {join(source, below, ""), {.fd = -1}};
        alloc_push(&extras->attachments, empty_folder);
    }
    for (size_t i = 0; i < list.count; i++) {
        const char *path = join(source, below, list.items[i].name);
        if (is_weights(source, path) || is_side_file(source, path)) {
            continue;
        }
        const char *reason = reason_to_skip(source, path, &list.items[i]);
        if (reason != NULL) {
            leave_out(source, path, reason);
        } else if (list.items[i].is_folder) {
            walk(source, extras, path);
        } else {
            attach(source, extras, path);
        }
    }
    folder_items_free(&list);
}

static void warn_of_files_left_behind(safetensors_model *source)
{
    if (exists(source, ADAPTER_CONFIG) && !is_adapter(source)) {
        leave_out(source, ADAPTER_CONFIG, OTHER_ADAPTER);
    }
    folder_items list;
    ckptd_error note;
    if (list_sorted(source->folder, &list, &note) != CKPTD_OK) {
        return;
    }
    error_format(&note, CKPTD_ERR_INVALID,
                 "a file was named and not its folder, so these stay behind:");
    size_t count = 0;
    for (size_t i = 0; i < list.count; i++) {
        const char *name = list.items[i].name;
        if (!is_weights(source, name) && !is_side_file(source, name)) {
            error_format_suffix(&note, "%s %s", count++ > 0 ? "," : "", name);
        }
    }
    folder_items_free(&list);
    if (count > 0) {
        output_diagnostic("%s", note.message);
    }
}

ckptd_code extra_files_gather(safetensors_model *source, extra_files *extras, ckptd_error *error)
{
    if (source->folder == NULL) {
        return CKPTD_OK;
    }
    const char *name = NULL;
    for (size_t i = 0; (name = model_folder_side_file(i)) != NULL; i++) {
        if (exists(source, name) && is_side_file(source, name)) {
            TRY(add_side_file(source, extras, name, error));
        }
    }
    if (!source->is_folder) {
        warn_of_files_left_behind(source);
        return CKPTD_OK;
    }
    const bool keeps_name = is_weights(source, "model.safetensors") ||
                            is_weights(source, "model.safetensors.index.json") ||
                            (is_weights(source, ADAPTER_WEIGHTS) && exists(source, ADAPTER_CONFIG));
    if (!keeps_name) {
        output_diagnostic("an export will have the weights of %s as model.safetensors",
                          source->path);
    }
    walk(source, extras, "");
    return CKPTD_OK;
}

ckptd_code extra_files_read(extra_files *extras, size_t index, uint64_t offset, void *target,
                            uint64_t size_bytes, ckptd_error *error)
{
    assert(index < extras->attachments.count);
    attachment *wanted = &extras->attachments.items[index];
    if (extras->reading != wanted) {
        if (extras->reading != NULL) {
            input_file_close(&extras->reading->source);
        }
        input_file again;
        TRY(input_file_open(wanted->source.path, &again, error));
        wanted->source.fd = again.fd; /* and it must still be as it was when it was listed */
        extras->reading = wanted;
    }
    return input_file_read(&wanted->source, target, size_bytes, offset, error);
}

void extra_files_free(extra_files *extras)
{
    if (extras->reading != NULL) {
        input_file_close(&extras->reading->source);
    }
    free(extras->attachments.items);
}

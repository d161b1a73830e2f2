#include "client/lib/export/weights.h"

#include <stdlib.h>
#include <string.h>

#include "client/lib/export/wrappers.h"
#include "common/interop/key_path.h"
#include "common/interop/safetensors_dtype.h"
#include "common/reader/reader.h"
#include "common/tensor/convert.h"
#include "common/tensor/name_map.h"
#include "common/util/hooks.h"

static const char *source_of(const ckptd_entry *entry)
{
    return entry->alias_of != NULL ? entry->alias_of : entry->name;
}

/* Whether the key is a whole level of some name, as "model" is, and "model/encoder" is not. */
static bool ends_a_level(const ckptd_reader *reader, const char *key)
{
    for (size_t i = 0; key[0] != '\0' && i < reader_count(reader); i++) {
        const char *rest = key_below(key, reader_entry(reader, i)->name);
        if (rest != NULL && rest[-1] == '/') {
            return true;
        }
    }
    return false;
}

/* A "/" in safetensors is a part of the name, and no level of a key path. */
static const char *exported_name(const ckptd_entry *entry, const char *rest, bool is_escaped,
                                 arena *names)
{
    if (entry->file_format == CKPTD_SAFETENSORS &&
        key_below(entry->file_key, entry->name) == rest) {
        return rest;
    }
    return key_dotted(names, rest, is_escaped);
}

static ckptd_code add_all_below(const ckptd_reader *reader, const char *key, weights *gathered,
                                ckptd_error *error)
{
    const bool has_structure = reader_find(reader, "%structure") != NULL;
    const bool is_level = ends_a_level(reader, key);
    for (size_t i = 0; i < reader_count(reader); i++) {
        const ckptd_entry *entry = reader_entry(reader, i);
        const char *rest = key_below(key, entry->name);
        if (rest == NULL || !models_is_tensor(entry) || (is_level && rest[-1] != '/')) {
            continue;
        }
        const bool is_escaped = has_structure || entry->file_format == CKPTD_TORCH_ZIP;
        if (is_escaped && (strncmp(rest, "%#", 2) == 0 || strstr(rest, "/%#") != NULL)) {
            return error_set(error, CKPTD_ERR_UNSUPPORTED,
                             "'%.500s' stands for a key that is too long, or is no string, so it "
                             "has no name to export; use ckptd.to_torch",
                             entry->name);
        }
        const weight next = {.name = exported_name(entry, rest, is_escaped, &gathered->names),
                             .entry = entry};
        if (next.name == NULL || !array_push(&gathered->list, next)) {
            return error_no_memory(error);
        }
    }
    return CKPTD_OK;
}

static size_t position(const name_map *map, const char *name)
{
    return name != NULL ? name_map_find(map, name) : NAME_MAP_ABSENT;
}

static bool are_tied(const ckptd_entry *a, const ckptd_entry *b)
{
    return a != NULL && b != NULL && a != b && strcmp(source_of(a), source_of(b)) == 0;
}

/* Only a name that the loader will tie again is left out. Any other tie is written twice. */
static void drop_ties(const cJSON *ties, const name_map *map, weights *gathered)
{
    for (const cJSON *tie = ties != NULL ? ties->child : NULL; tie != NULL; tie = tie->next) {
        const size_t target = position(map, tie->string);
        const size_t tied_to = position(map, cJSON_GetStringValue(tie));
        if (target != NAME_MAP_ABSENT && tied_to != NAME_MAP_ABSENT &&
            are_tied(gathered->list.items[target].entry, gathered->list.items[tied_to].entry)) {
            gathered->list.items[target].entry = NULL;
        }
    }
    size_t kept = 0;
    for (size_t i = 0; i < gathered->list.count; i++) {
        if (gathered->list.items[i].entry != NULL) {
            gathered->list.items[kept++] = gathered->list.items[i];
        }
    }
    gathered->list.count = kept;
}

/* `adapter` gives the saved name for each of the names that PEFT expects. */
static ckptd_code keep_adapter(const cJSON *adapter, const name_map *map, weights *gathered,
                               ckptd_error *error)
{
    weights kept = {0};
    ckptd_code code = CKPTD_OK;
    for (const cJSON *item = adapter->child; item != NULL && code == CKPTD_OK; item = item->next) {
        const size_t saved = position(map, cJSON_GetStringValue(item));
        if (saved == NAME_MAP_ABSENT || item->string == NULL) {
            code = error_set(error, CKPTD_ERR_MISMATCH,
                             "the adapter's '%.500s' was not saved: ckptd.Trainable leaves out "
                             "what is frozen, so save the model itself",
                             item->string != NULL ? item->string : "");
        } else if (!array_push(&kept.list,
                               ((weight){item->string, gathered->list.items[saved].entry, 0, 0}))) {
            code = error_no_memory(error);
        }
    }
    free(gathered->list.items);
    gathered->list = kept.list;
    return code;
}

static ckptd_code follow_record(const cJSON *record, weights *gathered, ckptd_error *error)
{
    const char *problem = cJSON_GetStringValue(json_find(record, "problem"));
    if (problem != NULL) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED,
                         "%.1000s; restore the model, and call its save_pretrained", problem);
    }
    if (gathered->list.count == 0) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "it has no tensor");
    }
    name_map map;
    TRY(name_map_build(&map, &gathered->list.items[0].name, sizeof(weight), gathered->list.count,
                       CKPTD_ERR_INVALID, error));
    const cJSON *adapter = json_find(record, "adapter");
    ckptd_code code = CKPTD_OK;
    if (adapter != NULL) {
        code = keep_adapter(adapter, &map, gathered, error);
    } else {
        drop_ties(json_find(record, "tied"), &map, gathered);
    }
    name_map_free(&map);
    return code;
}

/* Mixed-precision training keeps a wider copy, which is what a wider export should hold. */
static ckptd_code prefer_master(const ckptd_reader *reader, const model *whole, arena *names,
                                weight *item, ckptd_error *error)
{
    const char *masters = cJSON_GetStringValue(json_find(whole->record, "master"));
    const char *rest = key_below(whole->key, source_of(item->entry));
    if (masters == NULL || rest == NULL) {
        return CKPTD_OK;
    }
    const char *name = key_join(names, masters, rest);
    if (name == NULL) {
        return error_no_memory(error);
    }
    const ckptd_entry *master = reader_find(reader, name);
    if (master != NULL && convert_is_float(master->dtype) && master->ndim == item->entry->ndim &&
        (master->ndim == 0 ||
         memcmp(master->shape, item->entry->shape, master->ndim * sizeof *master->shape) == 0)) {
        item->entry = master;
    }
    return CKPTD_OK;
}

static ckptd_code settle_type(const ckptd_reader *reader, const choice *chosen, ckptd_dtype wanted,
                              weights *gathered, weight *item, ckptd_error *error)
{
    const ckptd_dtype stored = item->entry->dtype;
    item->dtype = wanted != 0 && convert_is_float(stored) ? wanted : stored;
    if (safetensors_dtype_name(stored) == NULL ||
        (safetensors_dtype_packing(stored) > 1 && item->entry->ndim == 0) ||
        strcmp(item->name, "__metadata__") == 0) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED,
                         "safetensors cannot hold the %s tensor '%.500s'; use ckptd.to_torch",
                         ckptd_dtype_name(stored), item->entry->name);
    }
    item->size_bytes =
        item->entry->size_bytes / ckptd_dtype_size(stored) * ckptd_dtype_size(item->dtype);
    gathered->size_bytes += item->size_bytes;
    if (item->dtype != stored && chosen->whole != NULL) {
        return prefer_master(reader, chosen->whole, &gathered->names, item, error);
    }
    return CKPTD_OK;
}

/* A module's own tensors are one level below it. Deeper ones are pieces of something else. */
static void warn_of_gaps(const choice *chosen, const weights *gathered, const ckptd_hooks *hooks)
{
    const model *whole = chosen->whole;
    if (whole == NULL || whole->record == NULL || json_find(chosen->record, "adapter") != NULL) {
        return;
    }
    if (cJSON_IsTrue(json_find(whole->record, "partial"))) {
        hooks_warn(hooks, "'%s' was saved without its frozen parameters, so the export lacks them",
                   whole->key);
    }
    for (size_t i = 0; i < gathered->list.count; i++) {
        const char *name = gathered->list.items[i].entry->name;
        const char *rest = key_below(whole->key, name);
        if (rest != NULL && strchr(rest, '/') != NULL) {
            hooks_warn(hooks,
                       "'%s' is a piece of a sparse or quantized tensor or of extra state; such "
                       "pieces are exported apart, and no loader will join them",
                       name);
            return;
        }
    }
}

static bool has_weights_in(const weights *gathered, const char *file_path)
{
    for (size_t i = 0; i < gathered->list.count; i++) {
        if (gathered->list.items[i].entry->file_path == file_path) {
            return true;
        }
    }
    return false;
}

/* Only the pickle says where such a storage belongs. */
static void warn_of_bare_storages(const ckptd_reader *reader, const weights *gathered,
                                  const ckptd_hooks *hooks)
{
    const char *passed_path = NULL;
    for (size_t i = 0; i < reader_count(reader); i++) {
        const ckptd_entry *entry = reader_entry(reader, i);
        if (!stock_file_is_bare_storage(entry) || reader_is_named_by_views(reader, entry) ||
            entry->file_path == passed_path) {
            continue;
        }
        if (has_weights_in(gathered, entry->file_path)) {
            hooks_warn(
                hooks,
                "'%s' has no key path, since it belongs to a sparse, quantized or subclassed "
                "tensor or to a pickled object. If that is a part of the model, the export "
                "lacks it",
                entry->name);
            return;
        }
        passed_path = entry->file_path;
    }
}

/* An empty key that is no model's asks for every tensor, as it was saved. */
static bool is_bare_state_dict(const choice *chosen)
{
    if (chosen->whole == NULL) {
        return chosen->key[0] != '\0';
    }
    return chosen->whole->record == NULL && chosen->whole->pretrained == NULL;
}

ckptd_code weights_gather(const ckptd_reader *reader, const choice *chosen,
                          const ckptd_export_options *options, weights *gathered,
                          ckptd_error *error)
{
    TRY(add_all_below(reader, chosen->key, gathered, error));
    if (is_bare_state_dict(chosen)) {
        TRY(wrappers_strip(gathered, &options->hooks, error));
    }
    TRY(follow_record(chosen->record, gathered, error));
    warn_of_gaps(chosen, gathered, &options->hooks);
    warn_of_bare_storages(reader, gathered, &options->hooks);
    for (size_t i = 0; i < gathered->list.count; i++) {
        TRY(settle_type(reader, chosen, options->dtype, gathered, &gathered->list.items[i], error));
    }
    return CKPTD_OK;
}

void weights_free(weights *gathered)
{
    free(gathered->list.items);
    arena_free(&gathered->names);
}

#include "common/repo/user_files.h"

#include <fnmatch.h>
#include <string.h>

#include "common/format/index_entry.h"
#include "common/format/side_file.h"
#include "common/repo/retention.h"
#include "common/store/posix.h"

/* In a new checkpoint, torch would load these in its place. */
static const char *const dcp_files[] = {".metadata", "__[0-9]*.metadata", "*.distcp"};
static const char *const format_files[] = {NAME_MANIFEST, "rank-[0-9][0-9][0-9][0-9][0-9]*.jsonl",
                                           "rank-[0-9][0-9][0-9][0-9][0-9]*.pack"};

static bool matches_any(const char *name, const char *const *patterns, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (fnmatch(patterns[i], name, 0) == 0) {
            return true;
        }
    }
    return false;
}

typedef struct side_files {
    entry_name names[CKPTD_MAX_FILES];
    size_t count;
} side_files;

static ckptd_code note_side_file(void *context, json_in *in, const cJSON *line)
{
    side_files *found = context;
    const char *name = side_file_read_name(in, line);
    if (in->code == CKPTD_OK && found->count < CKPTD_MAX_FILES) {
        found->names[found->count++] = name_entry(name);
    }
    return in->code;
}

static bool is_users(const char *name, const side_files *own)
{
    for (size_t i = 0; i < own->count; i++) {
        if (strcmp(name, own->names[i].text) == 0) {
            return false;
        }
    }
    return !matches_any(name, format_files, COUNT_OF(format_files)) &&
           !matches_any(name, dcp_files, COUNT_OF(dcp_files));
}

/* *source is the name of the folder whose files go over, or NULL. *replaced is its checkpoint, if
 * it is one. */
static ckptd_code find_source(const folder *run, catalog *list, const save_meta *meta,
                              const char **source, const catalog_item **replaced,
                              ckptd_error *error)
{
    catalog_forget(list, meta->name);
    TRY(catalog_refresh(run, list, error));
    *source = NULL;
    *replaced = catalog_find(list, meta->name);
    for (size_t i = 0; i < list->plain_folders.count; i++) {
        if (strcmp(list->plain_folders.items[i], meta->name) == 0) {
            *source = meta->name;
            return CKPTD_OK;
        }
    }
    for (size_t i = 0; i < list->links.count; i++) {
        const label *link = &list->links.items[i];
        if (link->is_label && strcmp(link->name, meta->name) == 0) {
            *replaced = catalog_find(list, link->target);
        }
    }
    const catalog_item *item = *replaced;
    if (item != NULL && catalog_failure_may_pass(item->status)) {
        return error_set(error, item->status, "%s", item->problem);
    }
    if (item == NULL || !catalog_item_is_sound_member(item) || item->is_link ||
        item->root.meta.lineage != meta->lineage || meta_is_same_save(&item->root.meta, meta) ||
        !meta_has_name(&item->root.meta, meta->name)) {
        return CKPTD_OK;
    }
    TRY(retention_add_inner_links(run, list, error));
    if (label_list_find_keeper(run, &list->links, item->name, meta->name) == NULL) {
        *source = item->name;
    }
    return CKPTD_OK;
}

/* If the index is damaged, the side files that it does not show pass for the user's. */
static ckptd_code read_side_files(const folder *checkpoint, const catalog_item *item,
                                  side_files *found, ckptd_error *error)
{
    static const index_entry_handlers handlers = {.on_file = note_side_file};
    const ckptd_code code = index_entry_read_all(posix_store(checkpoint), 0, &item->root.indexes[0],
                                                 &handlers, found, error);
    return catalog_failure_may_pass(code) ? code : CKPTD_OK;
}

static ckptd_code move_files(const folder *run, const char *from, const folder_items *children,
                             const side_files *own, const char *place, ckptd_error *error)
{
    for (size_t i = 0; i < children->count; i++) {
        const char *name = children->items[i].name;
        if (!is_users(name, own)) {
            continue;
        }
        const inner_path to = name_in(place, name);
        struct stat status;
        const ckptd_code code = folder_stat(run, to.text, &status, error);
        if (code == CKPTD_ERR_NOT_FOUND) {
            TRY(folder_rename(run, name_in(from, name).text, to.text, error));
        } else {
            TRY(code);
        }
    }
    folder checkpoint;
    TRY(folder_open_in(run, place, &checkpoint, error));
    const ckptd_code code = folder_sync(&checkpoint, error);
    folder_close(&checkpoint);
    return code;
}

ckptd_code user_files_take_in(const folder *run, catalog *list, const char *work_path,
                              const save_meta *meta, const char *place, ckptd_error *error)
{
    const char *source = NULL;
    const catalog_item *replaced = NULL;
    TRY(find_source(run, list, meta, &source, &replaced, error));
    if (source == NULL) {
        return CKPTD_OK;
    }
    const inner_path from = name_in(name_in(work_path, "../..").text, source);
    folder opened;
    folder_items children = {0};
    side_files own = {0};
    TRY(folder_open_in(run, source, &opened, error));
    ckptd_code code = CKPTD_OK;
    if ((replaced != NULL && read_side_files(&opened, replaced, &own, error) != CKPTD_OK) ||
        folder_list(&opened, &children, error) != CKPTD_OK ||
        move_files(run, from.text, &children, &own, place, error) != CKPTD_OK ||
        folder_sync(&opened, error) != CKPTD_OK) {
        code = error_code(error);
    }
    folder_items_free(&children);
    folder_close(&opened);
    return code;
}

#include "common/repo/trash.h"

#include <stdio.h>
#include <string.h>

/* Its default name, and then its own, since one save may have several folders. */
static inner_path path_in_trash(const char *trash_path, const catalog_item *item)
{
    entry_name name;
    snprintf(name.text, sizeof name.text, "%.40s.%.*s", catalog_item_default_name(item).text,
             CKPTD_MAX_KEY_BYTES, item->name);
    return name_in(trash_path, name.text);
}

/* The catalog may be older than the folder, which the user may have replaced. */
static ckptd_code put_one(const folder *run, const char *trash_path, catalog_item *item,
                          ckptd_error *error)
{
    if (item->status == CKPTD_OK) {
        folder opened;
        TRY(catalog_item_open(run, item, &opened, error));
        folder_close(&opened);
    }
    item->is_stale = true;
    const ckptd_code code =
        folder_rename(run, item->name, path_in_trash(trash_path, item).text, error);
    if (code != CKPTD_ERR_NO_SPACE && code != CKPTD_ERR_UNSUPPORTED) {
        return code;
    }
    /* The disk has no room for one more name, or it lies in an overlay's lower layer. A crash now
     * leaves it listed as damaged. */
    TRY(folder_sync(run, error));
    return folder_remove(run, name_in(name_in(trash_path, "../..").text, item->name).text, error);
}

ckptd_code trash_put(const folder *run, const char *trash_path, catalog_items *expired,
                     ckptd_error *error)
{
    ckptd_code result = CKPTD_OK;
    size_t moved = 0;
    for (size_t i = 0; i < expired->count; i++) {
        struct stat status;
        ckptd_error failure;
        const ckptd_code code = put_one(run, trash_path, expired->items[i], &failure);
        if (code == CKPTD_OK) {
            expired->items[moved++] = expired->items[i];
        } else if (code != CKPTD_ERR_NOT_FOUND ||
                   folder_stat(run, trash_path, &status, &failure) != CKPTD_OK) {
            *error = failure;
            result = error_code(error);
        }
    }
    expired->count = moved;
    return result;
}

ckptd_code trash_take_back(const folder *run, const char *trash_path, const catalog_item *item,
                           ckptd_error *error)
{
    TRY(folder_rename(run, path_in_trash(trash_path, item).text, item->name, error));
    return folder_sync(run, error);
}

ckptd_code trash_empty(const folder *run, const folder *trash, ckptd_error *error)
{
    TRY(folder_remove(trash, NAME_DISCARDED, error));
    folder_items children;
    TRY(folder_list(trash, &children, error));
    ckptd_code code = CKPTD_OK;
    bool is_synced = false;
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        const folder_item *child = &children.items[i];
        if (!child->is_folder || strstr(child->name, NAME_STEP_INFIX) == NULL) {
            continue;
        }
        if (!is_synced) {
            code = folder_sync(run, error);
            is_synced = true;
        }
        if (code == CKPTD_OK) {
            code = folder_remove(trash, child->name, error);
        }
    }
    folder_items_free(&children);
    return code;
}

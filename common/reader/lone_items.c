#include "common/reader/lone_items.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"

ckptd_code lone_items_open(const char *path, catalog_item *item, lone_file **opened,
                           ckptd_error *error)
{
    TRY(lone_file_open(path, opened, error));
    manifest now;
    if (manifest_gather(lone_file_store(*opened), &now, error) != CKPTD_OK) {
        lone_file_close(*opened);
        *opened = NULL;
        return error_code(error);
    }
    manifest_free(&item->root);
    item->root = now;
    item->root.version = MANIFEST_VERSION;
    item->root.totals.stored_bytes = (*opened)->size_bytes;
    item->step = now.meta.step;
    return CKPTD_OK;
}

ckptd_code lone_items_add(const char *path, catalog *list, ckptd_error *error)
{
    const char *slash = strrchr(path, '/');
    catalog_item *item = catalog_item_create_file(slash != NULL ? slash + 1 : path);
    if (item == NULL || !array_push(list, item)) {
        catalog_item_free(item);
        return error_no_memory(error);
    }
    lone_file *opened = NULL;
    if (lone_items_open(path, item, &opened, error) == CKPTD_OK) {
        lone_file_close(opened);
        return CKPTD_OK;
    }
    struct stat status;
    ckptd_error ignored;
    if (folder_stat_path(path, &status, &ignored) == CKPTD_OK) {
        item->root.meta.time_ms = (uint64_t)status.st_mtim.tv_sec * 1000 +
                                  (uint64_t)status.st_mtim.tv_nsec / (NS_PER_S / 1000);
    }
    return catalog_item_note_problem(item, error);
}

static int compare_saves(const void *left, const void *right)
{
    const catalog_item *a = *(catalog_item *const *)left;
    const catalog_item *b = *(catalog_item *const *)right;
    if (a->root.meta.time_ms != b->root.meta.time_ms) {
        return COMPARE(a->root.meta.time_ms, b->root.meta.time_ms);
    }
    if (a->root.meta.sequence != b->root.meta.sequence) {
        return COMPARE(a->root.meta.sequence, b->root.meta.sequence);
    }
    return strcmp(b->name, a->name);
}

static void put_in_order(catalog *list)
{
    if (list->count > 1) {
        qsort((void *)list->items, list->count, array_item_size(list), compare_saves);
    }
    for (size_t i = list->count; i-- > 0;) {
        catalog_item *item = list->items[i];
        item->membership = list->resumable = CKPTD_MEMBER;
        item->commit = i + 1;
        const catalog_item *next = i + 1 < list->count ? list->items[i + 1] : NULL;
        if (next != NULL && item->status == CKPTD_OK && next->status == CKPTD_OK &&
            meta_is_same_save(&item->root.meta, &next->root.meta)) {
            item->commit = next->commit;
            item->duplicate_of = next->duplicate_of != NULL ? next->duplicate_of : next;
        }
    }
}

ckptd_code lone_items_list(const folder *parent, catalog *list, ckptd_error *error)
{
    folder_items children;
    TRY(folder_list(parent, &children, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        const folder_item *child = &children.items[i];
        char path[PATH_MAX + sizeof(entry_name)];
        snprintf(path, sizeof path, "%s/%s", parent->path, child->name);
        if (child->name[0] != '.' && !child->is_folder && !child->is_link &&
            lone_file_is_marked(path)) {
            code = lone_items_add(path, list, error);
        }
    }
    folder_items_free(&children);
    put_in_order(list);
    return code;
}

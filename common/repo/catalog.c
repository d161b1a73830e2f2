/* A refresh lists the run, keeps each item whose name and inode are still there, reads the other
 * children, and has membership.c put all in order. If a child goes while it is being read, a writer
 * is at work and may have added a newer one, so the run is listed again. */
#include "common/repo/catalog.h"

#include <stdlib.h>
#include <string.h>

#include "common/repo/membership.h"

enum { MAX_LISTINGS = 100 };

static int by_name(const void *left, const void *right)
{
    return strcmp((*(catalog_item *const *)left)->name, (*(catalog_item *const *)right)->name);
}

/* Where that name is in by_name, or would be. */
static size_t place_of(const catalog *list, const char *name)
{
    size_t low = 0;
    for (size_t high = list->by_name.count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (strcmp(list->by_name.items[middle]->name, name) < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

catalog_item *catalog_find(const catalog *list, const char *name)
{
    const size_t at = place_of(list, name);
    if (at == list->by_name.count || strcmp(list->by_name.items[at]->name, name) != 0) {
        return NULL;
    }
    return list->by_name.items[at];
}

void catalog_forget(catalog *list, const char *name)
{
    catalog_item *item = name != NULL ? catalog_find(list, name) : NULL;
    if (item != NULL) {
        item->is_stale = true;
    }
}

static ckptd_code read_child(const folder *run, catalog *list, const folder_item *child,
                             ckptd_error *error)
{
    catalog_item *item = NULL;
    TRY(catalog_item_read(run, child, &item, error));
    if (item != NULL) {
        item->is_listed = true;
        if (!array_push(list, item)) {
            catalog_item_free(item);
            return error_no_memory(error);
        }
    } else if (child->is_folder) {
        const char *name = arena_strdup(&list->names, child->name);
        if (name == NULL || !array_push(&list->plain_folders, name)) {
            return error_no_memory(error);
        }
    }
    return CKPTD_OK;
}

static ckptd_code take_child(const folder *run, catalog *list, const folder_item *child,
                             ckptd_error *error)
{
    catalog_item *known = catalog_find(list, child->name);
    if (known != NULL && known->inode == child->inode && child->is_folder && !known->is_link &&
        known->status == CKPTD_OK && !known->is_stale) {
        known->is_listed = true;
        return CKPTD_OK;
    }
    uint64_t commit = 0;
    int64_t step = 0;
    const bool has_default_name = name_parse_checkpoint(child->name, &commit, &step);
    if (has_default_name) {
        list->next_commit = size_max(list->next_commit, commit + 1);
    }
    if (child->is_link) {
        bool is_label = false;
        TRY(label_list_add(run, child->name, &list->links, &is_label, error));
        if (is_label && !has_default_name) {
            return CKPTD_OK;
        }
    } else if (!child->is_folder) {
        return label_list_add_file(run, child->name, &list->links, error);
    }
    if (child->name[0] == '.' || strcmp(child->name, "lost+found") == 0) {
        return CKPTD_OK;
    }
    return read_child(run, list, child, error);
}

/* Frees the items that are not listed, and brings by_name up to date. Those from `first_new` on are
 * not in it yet. A few are inserted, which spares a save in a long run the sorting of all. */
static ckptd_code settle_items(catalog *list, size_t first_new, ckptd_error *error)
{
    catalog_items *names = &list->by_name;
    size_t kept = 0;
    for (size_t i = 0; i < names->count; i++) {
        if (names->items[i]->is_listed) {
            names->items[kept++] = names->items[i];
        }
    }
    names->count = kept;
    const bool inserts = list->count - first_new <= 4;
    ckptd_code code = CKPTD_OK;
    for (size_t i = first_new; i < list->count; i++) {
        catalog_item *item = list->items[i];
        const size_t at = inserts ? place_of(list, item->name) : names->count;
        if (!array_push(names, item)) {
            item->is_listed = false;
            code = error_no_memory(error);
            continue;
        }
        memmove((void *)&names->items[at + 1], (void *)&names->items[at],
                (names->count - 1 - at) * sizeof(catalog_item *));
        names->items[at] = item;
    }
    if (!inserts && names->count > 1) {
        qsort((void *)names->items, names->count, sizeof(catalog_item *), by_name);
    }
    kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i]->is_listed) {
            list->items[kept++] = list->items[i];
        } else {
            catalog_item_free(list->items[i]);
        }
    }
    list->count = kept;
    return code;
}

/* A label moves to its checkpoint's default name before the checkpoint does, and may be left there
 * by a failure. It still stands for that checkpoint. */
static void follow_labels_ahead(catalog *list)
{
    bool has_changed = false;
    for (size_t i = 0; i < list->links.count; i++) {
        label *link = &list->links.items[i];
        uint64_t commit = 0;
        int64_t step = 0;
        if (!link->is_label || !name_parse_checkpoint(link->target, &commit, &step) ||
            catalog_find(list, link->target) != NULL) {
            continue;
        }
        for (size_t k = 0; k < list->count; k++) {
            const catalog_item *item = list->items[k];
            if (item->commit == commit && item->step == step && item->membership == CKPTD_MEMBER) {
                link->target = item->name;
                has_changed = true;
            }
        }
    }
    if (has_changed) {
        label_list_sort(&list->links);
    }
}

static void put_in_order(catalog *list)
{
    list->resumable = membership_assign(list->items, list->count, &list->id);
    list->highest_epoch = 0;
    for (size_t i = 0; i < list->count; i++) {
        const catalog_item *item = list->items[i];
        list->next_commit = size_max(list->next_commit, item->commit + 1);
        list->highest_epoch = size_max(list->highest_epoch, item->root.meta.epoch);
    }
}

static ckptd_code take_children(const folder *run, catalog *list, const folder_items *children,
                                bool *lost_one, ckptd_error *error)
{
    const size_t first_new = list->count;
    for (size_t i = 0; i < list->count; i++) {
        list->items[i]->is_listed = false;
    }
    label_list_free(&list->links);
    arena_free(&list->names);
    list->plain_folders.count = 0;
    list->next_commit = 1;
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < children->count; i++) {
        code = take_child(run, list, &children->items[i], error);
        if (code == CKPTD_ERR_NOT_FOUND) {
            *lost_one = true;
            code = CKPTD_OK;
        }
    }
    label_list_sort(&list->links);
    TRY(settle_items(list, first_new, error));
    return code;
}

static ckptd_code list_until_steady(const folder *run, catalog *list, ckptd_error *error)
{
    bool lost_one = true;
    for (int listings = 0; lost_one && listings < MAX_LISTINGS; listings++) {
        lost_one = false;
        folder_items children;
        TRY(folder_list(run, &children, error));
        const ckptd_code code = take_children(run, list, &children, &lost_one, error);
        folder_items_free(&children);
        TRY(code);
    }
    /* Last, since a first commit stores the id before its checkpoint. */
    return run_id_read(run, &list->id, &list->id_is_stored, error);
}

ckptd_code catalog_refresh(const folder *run, catalog *list, ckptd_error *error)
{
    const ckptd_code code = list_until_steady(run, list, error);
    list->is_listed = code == CKPTD_OK;
    put_in_order(list);
    follow_labels_ahead(list);
    return code;
}

ckptd_code catalog_ensure(const folder *run, catalog *list, ckptd_error *error)
{
    return list->is_listed ? CKPTD_OK : catalog_refresh(run, list, error);
}

void catalog_add(const folder *run, catalog *list, const char *name)
{
    const size_t first_new = list->count;
    struct stat status;
    ckptd_error error;
    list->is_listed = list->is_listed && catalog_find(list, name) == NULL &&
                      folder_stat(run, name, &status, &error) == CKPTD_OK &&
                      read_child(run, list, &(folder_item){name, status.st_ino, .is_folder = true},
                                 &error) == CKPTD_OK &&
                      settle_items(list, first_new, &error) == CKPTD_OK &&
                      list->count > first_new && list->items[first_new]->status == CKPTD_OK;
    put_in_order(list);
}

void catalog_free(catalog *list)
{
    for (size_t i = 0; i < list->count; i++) {
        catalog_item_free(list->items[i]);
    }
    free((void *)list->items);
    free((void *)list->by_name.items);
    free((void *)list->plain_folders.items);
    arena_free(&list->names);
    label_list_free(&list->links);
    *list = (catalog){0};
}

catalog_item *catalog_find_save(const catalog *list, const save_meta *meta)
{
    for (size_t i = list->count; i-- > 0;) {
        catalog_item *item = list->items[i];
        if (item->status == CKPTD_OK && meta_is_same_save(&item->root.meta, meta)) {
            return item;
        }
    }
    return NULL;
}

bool catalog_has_rival(const catalog *list, const catalog_item *item)
{
    for (size_t i = 0; i < list->count; i++) {
        if (membership_are_rivals(list->items[i], item)) {
            return true;
        }
    }
    return false;
}

ckptd_code catalog_find_head(const catalog *list, catalog_item **head, ckptd_error *error)
{
    *head = NULL;
    for (size_t i = list->count; *head == NULL && i-- > 0;) {
        catalog_item *item = list->items[i];
        if (item->membership != CKPTD_RENAMED && catalog_failure_may_pass(item->status)) {
            return error_set(error, item->status, "%s", item->problem);
        }
        if (catalog_item_is_sound_member(item)) {
            *head = item;
        }
    }
    return CKPTD_OK;
}

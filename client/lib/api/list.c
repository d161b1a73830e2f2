#include "client/lib/api/list.h"

#include <stdio.h>
#include <stdlib.h>

#include "client/lib/base/abi.h"
#include "common/repo/label.h"

typedef struct listed {
    ckptd_info info;
    manifest root;
} listed;

struct ckptd_listing {
    listed *items;
    size_t count;
    label_list labels;
    arena memory;
};

static ckptd_code attach_labels(ckptd_listing *listing, catalog_item item, ckptd_info *info,
                                ckptd_error *error)
{
    const label_list *all = &listing->labels;
    size_t count = 0;
    for (size_t i = 0; i < all->count; i++) {
        count += label_points_at(&all->items[i], item);
    }
    const char **names = arena_alloc(&listing->memory, count * sizeof *names);
    if (names == NULL) {
        return error_no_memory(error);
    }
    info->labels = names;
    for (size_t i = 0; i < all->count; i++) {
        if (label_points_at(&all->items[i], item)) {
            names[info->label_count++] = all->items[i].name;
        }
    }
    return CKPTD_OK;
}

static ckptd_code add(ckptd_listing *listing, const source *from, catalog_item item,
                      ckptd_error *error)
{
    char path[PATH_MAX + sizeof(short_name) + 1];
    snprintf(path, sizeof path, "%s%s%s", from->top.path, from->is_run ? "/" : "",
             from->is_run ? catalog_name(item).text : "");
    const char *kept_path = arena_strdup(&listing->memory, path);
    if (kept_path == NULL) {
        return error_no_memory(error);
    }
    listed *next = &listing->items[listing->count];
    folder opened;
    const ckptd_code code = source_open_item(from, item, &opened, &next->root, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return CKPTD_OK;
    }
    if (code == CKPTD_ERR_NO_MEMORY) {
        return code;
    }
    listing->count++;
    if (code == CKPTD_OK) {
        folder_close(&opened);
        next->info = source_describe(kept_path, item, &next->root);
        return attach_labels(listing, item, &next->info, error);
    }
    next->info = (ckptd_info){.path = kept_path,
                              .commit = item.commit,
                              .step = item.step,
                              .status = code,
                              .problem = arena_strdup(&listing->memory, error->message)};
    if (next->info.problem == NULL) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static ckptd_code fill(ckptd_listing *listing, const source *from, const catalog *items,
                       ckptd_error *error)
{
    listing->items = calloc(items->count + 1, sizeof *listing->items);
    if (listing->items == NULL) {
        return error_no_memory(error);
    }
    if (from->is_run) {
        TRY(label_list_read(&from->top, &listing->labels, error));
    }
    for (size_t i = 0; i < items->count; i++) {
        TRY(add(listing, from, items->items[i], error));
    }
    return CKPTD_OK;
}

ckptd_code list_make(const source *from, const catalog *items, ckptd_listing **listing,
                     ckptd_error *error)
{
    ckptd_listing *made = calloc(1, sizeof *made);
    if (made == NULL) {
        return error_no_memory(error);
    }
    if (fill(made, from, items, error) != CKPTD_OK) {
        ckptd_listing_free(made);
        return error_code(error);
    }
    *listing = made;
    return CKPTD_OK;
}

/* Sets *stale if the newest checkpoint went meanwhile, which means that there is a newer one. */
static ckptd_code list_once(const char *path, ckptd_listing **listing, bool *stale,
                            ckptd_error *error)
{
    source from;
    ckptd_code code = source_open(path, &from, error);
    if (code == CKPTD_OK) {
        code = list_make(&from, &from.list, listing, error);
    }
    if (code == CKPTD_OK) {
        const ckptd_info *newest = ckptd_listing_get(*listing, (*listing)->count - 1);
        *stale = from.list.count > 0 &&
                 (newest == NULL || newest->commit != from.list.items[from.list.count - 1].commit);
    }
    source_close(&from);
    return code;
}

ckptd_code ckptd_list(const char *path, ckptd_listing **listing, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    if (listing == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "there is nowhere to store the listing");
    }
    *listing = NULL;
    bool stale = true;
    for (int attempt = 0; stale && attempt < SOURCE_MAX_ATTEMPTS; attempt++) {
        ckptd_listing_free(*listing);
        *listing = NULL;
        TRY(list_once(path, listing, &stale, error));
    }
    return CKPTD_OK;
}

size_t ckptd_listing_count(const ckptd_listing *listing)
{
    return listing == NULL ? 0 : listing->count;
}

const ckptd_info *ckptd_listing_get(const ckptd_listing *listing, size_t index)
{
    return index < ckptd_listing_count(listing) ? &listing->items[index].info : NULL;
}

void ckptd_listing_free(ckptd_listing *listing)
{
    if (listing == NULL) {
        return;
    }
    for (size_t i = 0; i < listing->count; i++) {
        manifest_free(&listing->items[i].root);
    }
    free(listing->items);
    label_list_free(&listing->labels);
    arena_free(&listing->memory);
    free(listing);
}

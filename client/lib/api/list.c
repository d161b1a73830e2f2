#include "client/lib/api/list.h"

#include <stdio.h>
#include <stdlib.h>

#include "client/lib/api/open_handles.h"
#include "client/lib/base/abi.h"
#include "common/reader/selection.h"

struct ckptd_listing {
    ckptd_info *items;
    size_t count;
    catalog list; /* the items point into these two */
    arena memory;
};

/* A restore passes over a damaged manifest, and stops at any other that it cannot read. */
static const catalog_item *find_latest(const source *from)
{
    for (size_t i = from->list.count; from->is_run && i-- > 0;) {
        const catalog_item *item = from->list.items[i];
        if (selection_may_be_latest(from, item) && item->status != CKPTD_ERR_DAMAGED) {
            return item;
        }
    }
    return NULL;
}

static ckptd_code add(ckptd_listing *listing, const source *from, const catalog_item *item,
                      ckptd_error *error)
{
    char path[PATH_MAX + sizeof(entry_name) + 1];
    snprintf(path, sizeof path, "%s%s%s", from->top.path, from->is_run ? "/" : "",
             from->is_run ? item->name : "");
    const label *labels = NULL;
    const size_t label_count = label_list_find(&from->list.links, item->name, &labels);
    const char **names = arena_alloc(&listing->memory, label_count * sizeof *names);
    ckptd_info info = source_describe(arena_strdup(&listing->memory, path), item);
    if (info.path == NULL || names == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < label_count; i++) {
        names[i] = labels[i].name;
    }
    info.labels = names;
    info.label_count = label_count;
    listing->items[listing->count++] = info;
    return CKPTD_OK;
}

ckptd_code list_make(source *from, catalog_item *const *items, size_t count,
                     ckptd_listing **listing, ckptd_error *error)
{
    ckptd_listing *made = calloc(1, sizeof *made);
    if (made == NULL || (made->items = calloc(count + 1, sizeof *made->items)) == NULL) {
        free(made);
        return error_no_memory(error);
    }
    const catalog_item *latest = find_latest(from);
    for (size_t i = 0; i < count; i++) {
        if (add(made, from, items[i], error) != CKPTD_OK) {
            ckptd_listing_free(made);
            return error_code(error);
        }
        made->items[i].is_latest = items[i] == latest;
    }
    made->list = from->list;
    from->list = (catalog){0};
    source_close(from);
    *listing = made;
    return CKPTD_OK;
}

ckptd_code ckptd_list(const char *path, ckptd_listing **listing, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    if (listing == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "there is nowhere to store the listing");
    }
    *listing = NULL;
    if (path != NULL) {
        open_handles_await_pruning(path);
    }
    source from;
    ckptd_code code = source_open_to_read(path, &from, error);
    if (code == CKPTD_OK) {
        code = list_make(&from, from.list.items, from.list.count, listing, error);
    }
    source_close(&from);
    return code;
}

size_t ckptd_listing_count(const ckptd_listing *listing)
{
    return listing == NULL ? 0 : listing->count;
}

const ckptd_info *ckptd_listing_get(const ckptd_listing *listing, size_t index)
{
    return index < ckptd_listing_count(listing) ? &listing->items[index] : NULL;
}

void ckptd_listing_free(ckptd_listing *listing)
{
    if (listing == NULL) {
        return;
    }
    free(listing->items);
    catalog_free(&listing->list);
    arena_free(&listing->memory);
    free(listing);
}

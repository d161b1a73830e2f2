/* A released folder leaves its name in one rename: into the trash if it is not needed, and else to
 * its default name. So the next release prunes whatever a crash left, and needs no record. */
#include "common/repo/release.h"

#include <stdlib.h>
#include <string.h>

#include "common/repo/retention.h"
#include "common/repo/trash.h"
#include "common/util/hooks.h"

static bool is_of_lineage(const catalog_item *item, uint64_t lineage)
{
    return catalog_item_is_sound_member(item) && item->root.meta.lineage == lineage;
}

/* Retention never reaches a folder from outside the lineage, so its rules are applied here. */
static bool may_stand_in(const removal *asked, const catalog_item *other, const catalog_item *item)
{
    if (other == item || other->is_link || !catalog_item_is_sound_member(other)) {
        return false;
    }
    if (meta_is_same_save(&other->root.meta, &item->root.meta)) {
        return true;
    }
    const uint64_t every = asked->policy.keep_every;
    const bool is_milestone = every > 0 && (uint64_t)item->step % every == 0;
    return asked->with_checkpoint && !is_of_lineage(item, asked->lineage) && !is_milestone &&
           (other->root.totals.nan_tensors == 0 || item->root.totals.nan_tensors > 0);
}

static bool has_stand_in(const namer *writer, const removal *asked, const catalog_item *item)
{
    for (size_t i = writer->list->count; i-- > 0;) {
        catalog_item *other = writer->list->items[i];
        ckptd_error ignored;
        if (may_stand_in(asked, other, item) &&
            retention_check_whole(writer->run, other, &asked->policy, &ignored) == CKPTD_OK) {
            return true;
        }
    }
    return false;
}

/* An intent that power loss brought back would give the name again. */
static ckptd_code sync_epoch(const namer *writer, ckptd_error *error)
{
    folder epoch;
    TRY(folder_open_in(writer->run, writer->work_path, &epoch, error));
    const ckptd_code code = folder_sync(&epoch, error);
    folder_close(&epoch);
    return code;
}

static ckptd_code move_away(const namer *writer, const removal *asked, catalog_item *item,
                            ckptd_error *error)
{
    if (has_stand_in(writer, asked, item)) {
        return retention_prune(writer->run, writer->work_path, &(catalog_items){&item, 1, 1},
                               error);
    }
    const short_name fallback = catalog_item_default_name(item);
    struct stat status;
    const ckptd_code found = folder_stat(writer->run, fallback.text, &status, error);
    if (found != CKPTD_ERR_NOT_FOUND) {
        return found;
    }
    /* By way of the epoch, so that a fenced writer cannot reach it. */
    const inner_path fenced = name_in(name_in(writer->work_path, "../..").text, item->name);
    item->is_stale = true;
    return folder_rename(writer->run, fenced.text, fallback.text, error);
}

static ckptd_code free_folder_name(const namer *writer, const removal *asked, ckptd_error *error)
{
    catalog_item *item = catalog_find(writer->list, asked->label);
    if (item != NULL && catalog_failure_may_pass(item->status)) {
        return error_set(error, item->status, "%s", item->problem);
    }
    if (item == NULL || item->status != CKPTD_OK || item->is_link ||
        item->membership == CKPTD_RENAMED ||
        (item->membership == CKPTD_COPIED && !asked->with_checkpoint)) {
        return CKPTD_OK;
    }
    TRY(retention_add_inner_links(writer->run, writer->list, error));
    const label *keeper =
        label_list_find_keeper(writer->run, &writer->list->links, item->name, NULL);
    if (keeper != NULL) {
        hooks_warn(writer->hooks, "%s/%s is not removed, since the link %s points at it",
                   writer->run->path, item->name, keeper->name);
        return CKPTD_OK;
    }
    return move_away(writer, asked, item, error);
}

static bool is_label(const label_list *links, const char *name)
{
    for (size_t i = 0; i < links->count; i++) {
        if (links->items[i].is_label && strcmp(links->items[i].name, name) == 0) {
            return true;
        }
    }
    return false;
}

static ckptd_code free_name(const namer *writer, const removal *asked, ckptd_error *error)
{
    catalog_forget(writer->list, asked->label);
    TRY(catalog_refresh(writer->run, writer->list, error));
    TRY(sync_epoch(writer, error));
    if (is_label(&writer->list->links, asked->label)) {
        TRY(label_remove(writer->run, writer->work_path, asked->label, error));
    } else {
        TRY(free_folder_name(writer, asked, error));
    }
    return folder_sync(writer->run, error);
}

static bool has_unnamed(const catalog *list, uint64_t lineage)
{
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i]->naming == NAMING_DEFAULT && is_of_lineage(list->items[i], lineage)) {
            return true;
        }
    }
    return false;
}

static ckptd_code prune_unnamed(const namer *writer, const removal *asked, ckptd_error *error)
{
    TRY(catalog_refresh(writer->run, writer->list, error));
    if (!has_unnamed(writer->list, asked->lineage)) {
        return CKPTD_OK;
    }
    catalog_items expired;
    ckptd_code code = retention_choose(writer->run, writer->list, &asked->policy, asked->lineage,
                                       UINT64_MAX, &expired, error);
    size_t unnamed = 0;
    for (size_t i = 0; i < expired.count; i++) {
        if (expired.items[i]->naming == NAMING_DEFAULT) {
            expired.items[unnamed++] = expired.items[i];
        }
    }
    expired.count = unnamed;
    if (code == CKPTD_OK && unnamed > 0) {
        code = retention_prune(writer->run, writer->work_path, &expired, error);
    }
    if (code == CKPTD_OK && unnamed > 0) {
        code = folder_sync(writer->run, error);
    }
    free((void *)expired.items);
    return code;
}

ckptd_code release_apply(const namer *writer, const removal *asked, ckptd_error *error)
{
    ckptd_code code = CKPTD_OK;
    if (!asked->displaced) {
        code = free_name(writer, asked, error);
    }
    if (code == CKPTD_OK) {
        code = prune_unnamed(writer, asked, error);
    }
    writer->list->is_listed = false;
    return code;
}

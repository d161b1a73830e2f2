/* ckptd_prune finds the lineage's newest checkpoint, has retention choose what has expired,
 * verifies that newest one in full, renames the expired into a trash folder, and empties it.
 *
 * Nothing is removed after a failure up to the renames. A crash after them leaves the trash, which
 * the next prune that removes something empties. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/lib/api/list.h"
#include "client/lib/base/abi.h"
#include "common/interop/foreign_formats.h"
#include "common/repo/integrity/twins.h"
#include "common/repo/retention.h"
#include "common/repo/trash.h"
#include "common/repo/work_folder.h"

/* The newest member of the lineage, or of any if that is 0. */
static ckptd_code find_newest(const source *from, uint64_t lineage, const catalog_item **newest,
                              ckptd_error *error)
{
    bool has_member = false;
    for (size_t i = from->list.count; i-- > 0;) {
        const catalog_item *item = from->list.items[i];
        if (item->membership != CKPTD_MEMBER) {
            continue;
        }
        has_member = true;
        if (item->status == CKPTD_OK && (lineage == 0 || item->root.meta.lineage == lineage)) {
            *newest = item;
            return CKPTD_OK;
        }
        if (item->status != CKPTD_OK && item->status != CKPTD_ERR_DAMAGED) {
            return error_set(error, item->status, "%s", item->problem);
        }
    }
    if (lineage != 0) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s has no checkpoint of lineage %" PRIu64,
                         from->top.path, lineage);
    }
    if (from->list.count == 0) {
        error_format(error, CKPTD_ERR_EMPTY, "%s has no ckptd checkpoint", from->top.path);
        if (foreign_formats_mention(from->top.path, error)) {
            return error_code(error);
        }
        return error_set(error, CKPTD_ERR_EMPTY, "nothing was saved in %s yet", from->top.path);
    }
    if (!has_member) {
        return error_set(
            error, CKPTD_ERR_EMPTY,
            "every checkpoint in %s was copied in or renamed, and those are never pruned",
            from->top.path);
    }
    return error_set(error, CKPTD_ERR_DAMAGED, "no checkpoint in %s can be read", from->top.path);
}

/* A daemon that prunes has just written the newest checkpoint. Here it may have rotted since. */
static ckptd_code verify(const source *from, const catalog_item *item, ckptd_error *error)
{
    char path[PATH_MAX + sizeof(entry_name) + 1];
    snprintf(path, sizeof path, "%s/%s", from->top.path, item->name);
    ckptd_reader *reader = NULL;
    ckptd_code code = ckptd_reader_open(path, NULL, &reader, error);
    if (code == CKPTD_OK) {
        code = ckptd_reader_verify(reader, error);
    }
    ckptd_reader_close(reader);
    if (code != CKPTD_OK) {
        return error_prefix(error, "nothing was pruned, since the newest checkpoint "
                                   "does not verify");
    }
    return CKPTD_OK;
}

/* A misspelt metric would make no checkpoint the best, and prune the one that is. */
static ckptd_code require_metric(const source *from, uint64_t lineage, const char *name,
                                 ckptd_error *error)
{
    bool found = false;
    for (size_t i = 0; !found && i < from->list.count; i++) {
        const catalog_item *item = from->list.items[i];
        const save_meta *meta = &item->root.meta;
        found = catalog_item_is_sound_member(item) && meta->lineage == lineage &&
                meta_find_metric(meta->metrics, meta->metric_count, name) != NULL;
    }
    if (!found) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "no checkpoint of lineage %" PRIu64 " in %s has the metric '%s'", lineage,
                         from->top.path, name);
    }
    return CKPTD_OK;
}

static ckptd_code choose(source *from, const ckptd_prune_options *options, catalog_items *expired,
                         ckptd_error *error)
{
    if ((unsigned)options->best_mode > CKPTD_MAX) {
        return error_set(error, CKPTD_ERR_INVALID, "best_mode has no known value");
    }
    retention_policy given = {.keep_last = options->keep_last,
                              .keep_every = options->keep_every,
                              .keep_best = options->keep_best,
                              .best_metric = options->best_metric,
                              .best_is_max = options->best_mode == CKPTD_MAX};
    TRY(meta_check_policy(&given, error));
    if (!from->is_run) {
        return error_set(error, CKPTD_ERR_INVALID, "%s is one checkpoint, not a run",
                         from->top.path);
    }
    const catalog_item *newest = NULL;
    TRY(find_newest(from, options->lineage, &newest, error));
    const save_meta *meta = &newest->root.meta;
    given.damaged_from = meta->retention.damaged_from;
    given.damaged_to = meta->retention.damaged_to;
    given.damaged_epoch = meta->retention.damaged_epoch;
    given.damaged_sequence = meta->retention.damaged_sequence;
    const retention_policy *policy = meta_policy_prunes(&given) ? &given : &meta->retention;
    if (given.keep_best > 0) {
        TRY(require_metric(from, meta->lineage, given.best_metric, error));
    }
    TRY(retention_choose(&from->top, &from->list, policy, meta->lineage, newest->commit, expired,
                         error));
    return expired->count > 0 ? verify(from, newest, error) : CKPTD_OK;
}

static ckptd_code remove_expired(const folder *run, catalog_items *expired, ckptd_error *error)
{
    folder trash;
    short_name path;
    TRY(folder_sync(run, error)); /* the newest may be a daemon's, and not yet durable */
    TRY(work_folder_open(run, &trash, &path, error));
    ckptd_code code = retention_prune(run, path.text, expired, error);
    ckptd_error emptying;
    if (trash_empty(run, &trash, &emptying) != CKPTD_OK && code == CKPTD_OK) {
        *error = emptying;
        code = emptying.code;
    }
    folder_close(&trash);
    return code;
}

static ckptd_code prune(source *from, const ckptd_prune_options *options, ckptd_listing **listing,
                        ckptd_error *error)
{
    catalog_items expired = {0};
    ckptd_code code = choose(from, options, &expired, error);
    if (code == CKPTD_OK && options->dry_run == 0 && expired.count > 0) {
        twins_keep_apart(&from->top, &from->list, expired.items[0]->root.meta.lineage, &expired,
                         &(ckptd_hooks){0});
        code = remove_expired(&from->top, &expired, error);
    }
    if (code == CKPTD_OK) {
        code = list_make(from, expired.items, expired.count, listing, error);
    }
    free((void *)expired.items);
    return code;
}

ckptd_code ckptd_prune(const char *path, const ckptd_prune_options *options,
                       ckptd_listing **removed, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    ckptd_prune_options chosen;
    TRY(abi_import(&chosen, sizeof chosen, options, "ckptd_prune_options", error));
    source from;
    ckptd_listing *listing = NULL;
    ckptd_code code = source_open(path, &from, error);
    if (code == CKPTD_OK) {
        code = prune(&from, &chosen, &listing, error);
    }
    source_close(&from);
    if (removed == NULL || code != CKPTD_OK) {
        ckptd_listing_free(listing);
        listing = NULL;
    }
    if (removed != NULL) {
        *removed = listing;
    }
    return code;
}

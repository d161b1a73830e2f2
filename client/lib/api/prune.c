/* ckptd_prune finds the lineage's newest checkpoint, has retention choose what has expired,
 * verifies that newest one in full, renames the expired into a trash folder, and empties it.
 *
 * Nothing is removed after a failure up to the renames. A crash after them leaves the trash, which
 * the next prune that removes something empties. */
#include <inttypes.h>
#include <stdio.h>

#include "client/lib/api/list.h"
#include "client/lib/base/abi.h"
#include "common/repo/retention.h"
#include "common/repo/trash.h"

#define PRUNED_PATH NAME_PENDING "/" NAME_PRUNED

/* The newest checkpoint of the lineage, or of any if that is 0. */
static ckptd_code find_newest(const source *from, uint64_t lineage, catalog_item *item,
                              manifest *parsed, ckptd_error *error)
{
    for (size_t i = from->list.count; i-- > 0;) {
        *item = from->list.items[i];
        const ckptd_code code = catalog_open(&from->top, *item, NULL, parsed, error);
        if (code == CKPTD_OK && (lineage == 0 || parsed->meta.lineage == lineage)) {
            return CKPTD_OK;
        }
        if (code == CKPTD_OK) {
            manifest_free(parsed);
        } else if (code != CKPTD_ERR_DAMAGED && code != CKPTD_ERR_NOT_FOUND) {
            return code;
        }
    }
    if (lineage != 0) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s has no checkpoint of lineage %" PRIu64,
                         from->top.path, lineage);
    }
    if (from->list.count == 0) {
        return error_set(error, CKPTD_ERR_EMPTY, "nothing was saved in %s yet", from->top.path);
    }
    return error_set(error, CKPTD_ERR_DAMAGED, "no checkpoint in %s can be read", from->top.path);
}

/* A daemon that prunes has just written the newest checkpoint. Here it may have rotted since. */
static ckptd_code verify(const source *from, catalog_item item, ckptd_error *error)
{
    char path[PATH_MAX + sizeof(short_name) + 1];
    snprintf(path, sizeof path, "%s/%s", from->top.path, catalog_name(item).text);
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
    ckptd_listing *listing = NULL;
    TRY(list_make(from, &from->list, &listing, error));
    bool found = false;
    for (size_t i = 0; !found && i < ckptd_listing_count(listing); i++) {
        const ckptd_info *info = ckptd_listing_get(listing, i);
        found = info->lineage == lineage &&
                meta_find_metric(info->metrics, info->metric_count, name) != NULL;
    }
    ckptd_listing_free(listing);
    if (!found) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "no checkpoint of lineage %" PRIu64 " in %s has the metric '%s'", lineage,
                         from->top.path, name);
    }
    return CKPTD_OK;
}

static ckptd_code choose(const source *from, const ckptd_prune_options *options, catalog *expired,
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
    catalog_item newest;
    manifest parsed;
    TRY(find_newest(from, options->lineage, &newest, &parsed, error));
    const uint64_t lineage = parsed.meta.lineage;
    given.damaged_from = parsed.meta.retention.damaged_from;
    given.damaged_to = parsed.meta.retention.damaged_to;
    const retention_policy *policy = meta_policy_prunes(&given) ? &given : &parsed.meta.retention;
    ckptd_code code = retention_choose(&from->top, policy, lineage, newest.commit, expired, error);
    manifest_free(&parsed);
    if (code == CKPTD_OK && given.keep_best > 0) {
        code = require_metric(from, lineage, given.best_metric, error);
    }
    if (code != CKPTD_OK || expired->count == 0) {
        return code;
    }
    return verify(from, newest, error);
}

static ckptd_code remove_expired(const folder *run, const catalog *expired, ckptd_error *error)
{
    folder pending;
    folder trash = FOLDER_CLOSED;
    TRY(folder_sync(run, error)); /* the newest may be a daemon's, and not yet durable */
    ckptd_code code = folder_make_in(run, NAME_PENDING, &pending, NULL, error);
    if (code == CKPTD_OK) {
        code = folder_make_in(&pending, NAME_PRUNED, &trash, NULL, error);
    }
    if (code == CKPTD_OK) {
        code = trash_put(run, PRUNED_PATH, expired, error);
        ckptd_error emptying;
        if (trash_empty(run, &trash, &emptying) != CKPTD_OK && code == CKPTD_OK) {
            *error = emptying;
            code = emptying.code;
        }
    }
    folder_close(&trash);
    folder_close(&pending);
    return code;
}

/* Whatever the result, the caller frees *listing. */
static ckptd_code prune(const source *from, const ckptd_prune_options *options,
                        ckptd_listing **listing, ckptd_error *error)
{
    catalog expired = {0};
    ckptd_code code = choose(from, options, &expired, error);
    if (code == CKPTD_OK) {
        code = list_make(from, &expired, listing, error);
    }
    if (code == CKPTD_OK && options->dry_run == 0 && expired.count > 0) {
        code = remove_expired(&from->top, &expired, error);
    }
    catalog_free(&expired);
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

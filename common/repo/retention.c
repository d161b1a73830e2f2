/* Reads the manifests, checks the checkpoints that the rules ask about, and reads the labels last.
 * Whatever cannot be read or checked, be it for a passing reason, errs on the side of keeping more.
 */
#include "common/repo/retention.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "common/repo/label.h"
#include "common/repo/retention_rules.h"
#include "common/store/posix.h"

typedef ARRAY(retention_item) retention_items;

ckptd_code retention_check_whole(const folder *run, catalog_item item,
                                 const retention_policy *policy, ckptd_error *error)
{
    if (retention_rules_passed_over(policy, item.commit)) {
        return error_set(error, CKPTD_ERR_DAMAGED, "a restore passed over %s/%s", run->path,
                         catalog_name(item).text);
    }
    folder checkpoint;
    TRY(folder_open_in(run, catalog_name(item).text, &checkpoint, error));
    manifest gathered;
    const ckptd_code code = manifest_gather(posix_store(&checkpoint), &gathered, error);
    manifest_free(&gathered);
    folder_close(&checkpoint);
    return code;
}

static catalog_item catalog_item_of(const retention_item *item)
{
    return (catalog_item){.commit = item->commit, .step = item->step};
}

static double best_metric_of(const save_meta *meta, const retention_policy *policy)
{
    if (policy->keep_best == 0) {
        return NAN;
    }
    const ckptd_metric *metric =
        meta_find_metric(meta->metrics, meta->metric_count, policy->best_metric);
    return metric != NULL ? metric->value : NAN;
}

static ckptd_code read_manifests(const folder *run, const retention_policy *policy, uint64_t newest,
                                 retention_items *found, ckptd_error *error)
{
    catalog list;
    TRY(catalog_list(run, &list, error));
    ckptd_code code = CKPTD_OK;
    const bool all_stay = list.count <= policy->keep_last;
    for (size_t i = 0; !all_stay && code == CKPTD_OK && i < list.count; i++) {
        const catalog_item listed = list.items[i];
        manifest parsed;
        if (listed.commit > newest || listed.is_link ||
            catalog_open(run, listed, NULL, &parsed, error) != CKPTD_OK) {
            continue;
        }
        const retention_item item = {.commit = listed.commit,
                                     .step = listed.step,
                                     .lineage = parsed.meta.lineage,
                                     .metric = best_metric_of(&parsed.meta, policy),
                                     .has_nan = parsed.totals.nan_tensors > 0};
        manifest_free(&parsed);
        if (!array_push(found, item)) {
            code = error_no_memory(error);
        }
    }
    catalog_free(&list);
    return code;
}

static void check_those_asked(const folder *run, const retention_policy *policy,
                              retention_items *all)
{
    for (size_t i = 0; i < all->count; i++) {
        retention_item *item = &all->items[i];
        if (item->decision == RETENTION_CHECK) {
            ckptd_error ignored;
            const ckptd_code code =
                retention_check_whole(run, catalog_item_of(item), policy, &ignored);
            item->integrity = code == CKPTD_OK ? RETENTION_WHOLE : RETENTION_BROKEN;
        }
    }
}

static ckptd_code read_labels(const folder *run, retention_items *all, ckptd_error *error)
{
    label_list labels;
    const ckptd_code code = label_list_read(run, &labels, error);
    for (size_t i = 0; i < all->count; i++) {
        retention_item *item = &all->items[i];
        for (size_t k = 0; !item->has_label && k < labels.count; k++) {
            item->has_label = label_points_at(&labels.items[k], catalog_item_of(item));
        }
    }
    label_list_free(&labels);
    return code;
}

ckptd_code retention_choose(const folder *run, const retention_policy *policy, uint64_t lineage,
                            uint64_t newest, catalog *expired, ckptd_error *error)
{
    *expired = (catalog){0};
    if (!meta_policy_prunes(policy)) {
        return CKPTD_OK;
    }
    retention_items all = {0};
    ckptd_code code = read_manifests(run, policy, newest, &all, error);
    if (code != CKPTD_OK || all.count == 0) {
        goto done;
    }
    while (retention_rules_decide(policy, lineage, all.items, all.count) > 0) {
        check_those_asked(run, policy, &all);
    }
    code = read_labels(run, &all, error);
    if (code != CKPTD_OK) {
        goto done;
    }
    const size_t unchecked = retention_rules_decide(policy, lineage, all.items, all.count);
    assert(unchecked == 0); /* a label keeps a checkpoint, but never makes one count */
    for (size_t i = 0; i < all.count; i++) {
        if (all.items[i].decision == RETENTION_PRUNE &&
            !array_push(expired, catalog_item_of(&all.items[i]))) {
            catalog_free(expired);
            code = error_no_memory(error);
            break;
        }
    }
done:
    free(all.items);
    return code;
}

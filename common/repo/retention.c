/* The rules first decide as if every checkpoint were whole. If that lets none go, nothing is read.
 * Otherwise those that are kept in another's place are checked: all that this catalog has not yet
 * found whole, and a few of the rest in turn. So a prune costs the same however many are kept.
 *
 * Whatever cannot be read or checked, be it for a passing reason, errs on the side of keeping more.
 */
#include "common/repo/retention.h"

#include <math.h>
#include <stdlib.h>

#include "common/repo/integrity/damage.h"
#include "common/repo/retention_rules.h"
#include "common/repo/trash.h"
#include "common/store/posix.h"

enum { CHECKS_IN_TURN = 8 };

/* A larger directory is taken for data, and is not searched for links. */
#define MAX_INNER_FOLDER_BYTES (64 * KIB)

typedef ARRAY(retention_item) retention_items;

ckptd_code retention_check_whole(const folder *run, catalog_item *item,
                                 const retention_policy *policy, ckptd_error *error)
{
    if (meta_was_passed_over(policy, &item->root.meta, item->commit)) {
        return error_set(error, CKPTD_ERR_DAMAGED, "a restore passed over %s/%s", run->path,
                         item->name);
    }
    if (item->is_damaged) {
        return error_set(error, CKPTD_ERR_DAMAGED, "damage was found in %s/%s", run->path,
                         item->name);
    }
    folder checkpoint;
    TRY(catalog_item_open(run, item, &checkpoint, error));
    manifest gathered;
    ckptd_code code = manifest_gather(posix_store(&checkpoint), &gathered, error);
    if (code == CKPTD_OK && !meta_is_same_save(&gathered.meta, &item->root.meta)) {
        code =
            error_set(error, CKPTD_ERR_DAMAGED, "%s has another save's indexes", checkpoint.path);
    }
    manifest_free(&gathered);
    folder_close(&checkpoint);
    return code;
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

static bool is_prunable(const catalog_item *item)
{
    return catalog_item_is_sound_member(item) && !item->is_link;
}

/* A save's duplicates lie just before the folder that stands for it. */
static size_t first_duplicate(const catalog *list, size_t position)
{
    size_t first = position;
    while (first > 0 && list->items[first - 1]->duplicate_of == list->items[position]) {
        first--;
    }
    return first;
}

/* A folder of that save that a restore would try, and in which no damage is known; or NULL. */
static catalog_item *find_undamaged(const catalog *list, size_t position)
{
    for (size_t at = position + 1; at-- > first_duplicate(list, position);) {
        if (is_prunable(list->items[at]) && !list->items[at]->is_damaged) {
            return list->items[at];
        }
    }
    return NULL;
}

/* A framework has saved that step again, and its removal of this one comes next. */
static bool is_replaced(const catalog *list, const catalog_item *item)
{
    const save_meta *meta = &item->root.meta;
    if (item->naming != NAMING_DEFAULT || !meta->joins_folder || meta->name == NULL) {
        return false;
    }
    const catalog_item *holder = catalog_find(list, meta->name);
    return holder != NULL && is_prunable(holder) && holder->commit > item->commit &&
           holder->step == item->step && holder->root.meta.lineage == meta->lineage;
}

static ckptd_code gather_facts(const catalog *list, const retention_policy *policy,
                               uint64_t lineage, uint64_t newest, retention_items *found,
                               ckptd_error *error)
{
    for (size_t i = 0; i < list->count; i++) {
        const catalog_item *listed = list->items[i];
        const save_meta *meta = &listed->root.meta;
        if (listed->commit > newest || !is_prunable(listed) || listed->duplicate_of != NULL ||
            meta->lineage != lineage) {
            continue;
        }
        const bool cannot_count = is_replaced(list, listed) ||
                                  meta_was_passed_over(policy, meta, listed->commit) ||
                                  find_undamaged(list, i) == NULL;
        const retention_item item = {.position = i,
                                     .step = listed->step,
                                     .metric = best_metric_of(meta, policy),
                                     .has_nan = listed->root.totals.nan_tensors > 0,
                                     .integrity =
                                         cannot_count ? RETENTION_BROKEN : RETENTION_UNCHECKED};
        if (!array_push(found, item)) {
            return error_no_memory(error);
        }
    }
    return CKPTD_OK;
}

static void check(const folder *run, catalog *list, const retention_policy *policy,
                  retention_item *item)
{
    ckptd_error ignored;
    catalog_item *listed = list->items[item->position];
    catalog_item *read = find_undamaged(list, item->position);
    const bool is_whole =
        read != NULL && retention_check_whole(run, read, policy, &ignored) == CKPTD_OK;
    item->integrity = is_whole ? RETENTION_WHOLE : RETENTION_BROKEN;
    listed->whole_at = is_whole ? list->retention_rounds : 0;
}

/* Of those that the rules ask about, the one that was found whole longest ago; or NULL. */
static retention_item *next_in_turn(const catalog *list, const retention_items *all)
{
    retention_item *next = NULL;
    for (size_t i = 0; i < all->count; i++) {
        retention_item *item = &all->items[i];
        if (item->decision == RETENTION_CHECK && item->integrity == RETENTION_UNCHECKED &&
            (next == NULL ||
             list->items[item->position]->whole_at < list->items[next->position]->whole_at)) {
            next = item;
        }
    }
    return next;
}

static void check_those_asked(const folder *run, catalog *list, const retention_policy *policy,
                              const retention_items *all)
{
    for (size_t i = 0; i < all->count; i++) {
        retention_item *item = &all->items[i];
        if (item->decision == RETENTION_CHECK && list->items[item->position]->whole_at == 0) {
            check(run, list, policy, item);
        }
    }
    retention_item *next = NULL;
    for (int checks = 0; checks < CHECKS_IN_TURN && (next = next_in_turn(list, all)) != NULL;
         checks++) {
        check(run, list, policy, next);
    }
    for (size_t i = 0; i < all->count; i++) {
        retention_item *item = &all->items[i];
        if (item->decision == RETENTION_CHECK && item->integrity == RETENTION_UNCHECKED) {
            item->integrity = RETENTION_WHOLE;
        }
    }
}

ckptd_code retention_add_inner_links(const folder *run, catalog *list, ckptd_error *error)
{
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; !catalog_failure_may_pass(code) && i < list->plain_folders.count; i++) {
        const char *name = list->plain_folders.items[i];
        struct stat status;
        code = folder_stat(run, name, &status, error);
        if (code == CKPTD_OK && (uint64_t)status.st_size <= MAX_INNER_FOLDER_BYTES) {
            code = label_list_add_all(run, name, &list->links, error);
        }
    }
    label_list_sort(&list->links);
    return catalog_failure_may_pass(code) ? code : CKPTD_OK;
}

/* A save's duplicates go with it, if they are members. */
static ckptd_code list_expired(const folder *run, const catalog *list, const retention_items *all,
                               catalog_items *expired, ckptd_error *error)
{
    expired->count = 0;
    for (size_t i = 0; i < all->count; i++) {
        const size_t last = all->items[i].position;
        const size_t first = first_duplicate(list, last);
        for (size_t at = first; all->items[i].decision == RETENTION_PRUNE && at <= last; at++) {
            catalog_item *item = list->items[at];
            if (is_prunable(item) &&
                label_list_find_keeper(run, &list->links, item->name, NULL) == NULL &&
                !array_push(expired, item)) {
                return error_no_memory(error);
            }
        }
    }
    return CKPTD_OK;
}

static ckptd_code decide(const folder *run, catalog *list, const retention_policy *policy,
                         const retention_items *all, catalog_items *expired, ckptd_error *error)
{
    size_t unchecked = retention_rules_decide(policy, all->items, all->count);
    TRY(list_expired(run, list, all, expired, error));
    if (expired->count == 0) {
        return CKPTD_OK;
    }
    list->retention_rounds++;
    while (unchecked > 0) {
        check_those_asked(run, list, policy, all);
        unchecked = retention_rules_decide(policy, all->items, all->count);
    }
    TRY(retention_add_inner_links(run, list, error));
    return list_expired(run, list, all, expired, error);
}

ckptd_code retention_choose(const folder *run, catalog *list, const retention_policy *policy,
                            uint64_t lineage, uint64_t newest, catalog_items *expired,
                            ckptd_error *error)
{
    *expired = (catalog_items){0};
    TRY(damage_mark(run, list, error));
    retention_items all = {0};
    ckptd_code code = gather_facts(list, policy, lineage, newest, &all, error);
    if (code == CKPTD_OK) {
        code = decide(run, list, policy, &all, expired, error);
    }
    if (code != CKPTD_OK) {
        expired->count = 0;
    }
    free(all.items);
    return code;
}

ckptd_code retention_foresee(const folder *run, const catalog *list, const save_meta *next,
                             catalog_item **survivor, ckptd_error *error)
{
    const retention_policy *policy = &next->retention;
    *survivor = NULL;
    retention_items all = {0};
    ckptd_code code = gather_facts(list, policy, next->lineage, UINT64_MAX, &all, error);
    const retention_item added = {.position = list->count, .step = next->step, .metric = NAN};
    if (code == CKPTD_OK && !array_push(&all, added)) {
        code = error_no_memory(error);
    }
    if (code != CKPTD_OK) {
        free(all.items);
        return code;
    }
    retention_rules_decide(policy, all.items, all.count);
    for (size_t i = all.count - 1; *survivor == NULL && i-- > 0;) {
        const retention_item *item = &all.items[i];
        const char *name = list->items[item->position]->name;
        if (item->integrity != RETENTION_BROKEN &&
            (item->decision != RETENTION_PRUNE ||
             label_list_find_keeper(run, &list->links, name, NULL) != NULL)) {
            *survivor = find_undamaged(list, item->position);
        }
    }
    free(all.items);
    return CKPTD_OK;
}

/* Whoever makes a label looks for its checkpoint afterwards, and this looks for links afterwards.
 * So one of the two always sees the other. */
ckptd_code retention_prune(const folder *run, const char *trash_path, catalog_items *expired,
                           ckptd_error *error)
{
    ckptd_code result = trash_put(run, trash_path, expired, error);
    if (expired->count == 0) {
        return result;
    }
    label_list links = {0};
    if (label_list_add_all(run, NULL, &links, error) != CKPTD_OK) {
        result = error_code(error);
    }
    label_list_sort(&links);
    size_t pruned = 0;
    for (size_t i = 0; i < expired->count; i++) {
        catalog_item *item = expired->items[i];
        if (label_list_find_keeper(run, &links, item->name, NULL) == NULL) {
            expired->items[pruned++] = item;
        } else if (trash_take_back(run, trash_path, item, error) != CKPTD_OK) {
            result = error_code(error);
        }
    }
    expired->count = pruned;
    label_list_free(&links);
    return result;
}

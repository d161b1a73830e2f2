#include "common/repo/retention_rules.h"

#include <math.h>
#include <stdlib.h>

#include "common/util/size.h"

/* The items of one lineage. Each rule keeps some, and the later ones sort them as they need. */
typedef struct candidates {
    const retention_policy *policy;
    retention_item *items;
    size_t count;
} candidates;

static void keep(retention_item *item)
{
    if (item->decision == RETENTION_PRUNE) {
        item->decision = RETENTION_KEEP;
    }
}

/* Keeps it, and returns whether it counts, so that another may go in its place. */
static bool keep_and_count(retention_item *item)
{
    keep(item);
    if (item->integrity == RETENTION_BROKEN) {
        return false;
    }
    if (item->integrity == RETENTION_UNCHECKED) {
        item->decision = RETENTION_CHECK;
    }
    return true;
}

static int by_commit(const void *left, const void *right)
{
    const retention_item *a = left;
    const retention_item *b = right;
    return COMPARE(a->position, b->position);
}

/* Of one step, the later commit comes first. */
static int by_step(const void *left, const void *right)
{
    const retention_item *a = left;
    const retention_item *b = right;
    return a->step != b->step ? COMPARE(a->step, b->step) : by_commit(b, a);
}

static bool may_be_best(const retention_item *item)
{
    return !isnan(item->metric) && !item->has_nan;
}

/* Of equals, the first to get there stays best. */
static int best_first(const retention_item *a, const retention_item *b, bool best_is_max)
{
    if (may_be_best(a) != may_be_best(b)) {
        return may_be_best(a) ? -1 : 1;
    }
    if (!may_be_best(a) || a->metric == b->metric) {
        return by_commit(a, b);
    }
    return (a->metric > b->metric) == best_is_max ? -1 : 1;
}

static int lowest_first(const void *left, const void *right)
{
    return best_first(left, right, false);
}

static int highest_first(const void *left, const void *right)
{
    return best_first(left, right, true);
}

static void keep_newest(const candidates *all, uint64_t wanted, bool without_nan)
{
    for (size_t i = all->count; wanted > 0 && i-- > 0;) {
        retention_item *item = &all->items[i];
        if (!(without_nan && item->has_nan) && keep_and_count(item)) {
            wanted--;
        }
    }
}

static void keep_best(const candidates *all)
{
    uint64_t wanted = all->policy->keep_best;
    if (wanted == 0) {
        return;
    }
    qsort(all->items, all->count, sizeof *all->items,
          all->policy->best_is_max ? highest_first : lowest_first);
    for (size_t i = 0; wanted > 0 && i < all->count && may_be_best(&all->items[i]); i++) {
        if (keep_and_count(&all->items[i])) {
            wanted--;
        }
    }
}

/* A step that was saved twice keeps its later commit, and the earlier too if that one is broken. */
static void keep_milestones(const candidates *all)
{
    const uint64_t every = all->policy->keep_every;
    if (every == 0) {
        return;
    }
    qsort(all->items, all->count, sizeof *all->items, by_step);
    int64_t kept_step = -1;
    for (size_t i = 0; i < all->count; i++) {
        retention_item *item = &all->items[i];
        if ((uint64_t)item->step % every != 0 || item->step == kept_step) {
            continue;
        }
        keep(item);
        const bool has_earlier_commit = i + 1 < all->count && item[1].step == item->step;
        if (has_earlier_commit && keep_and_count(item)) {
            kept_step = item->step;
        }
    }
}

size_t retention_rules_decide(const retention_policy *policy, retention_item *items, size_t count)
{
    const bool prunes = meta_policy_prunes(policy);
    for (size_t i = 0; i < count; i++) {
        items[i].decision = prunes ? RETENTION_PRUNE : RETENTION_KEEP;
    }
    if (count == 0 || !prunes) {
        return 0;
    }
    const candidates all = {policy, items, count};
    keep_newest(&all, size_max(policy->keep_last, 1), false);
    keep_newest(&all, 1, true);
    keep_best(&all);
    keep_milestones(&all);

    if (policy->keep_best > 0 || policy->keep_every > 0) {
        qsort(items, count, sizeof *items, by_commit);
    }
    size_t to_check = 0;
    for (size_t i = 0; i < count; i++) {
        to_check += items[i].decision == RETENTION_CHECK;
    }
    return to_check;
}

#include "common/repo/retention.h"

#include <math.h>
#include <stdlib.h>

#include "common/repo/label.h"

typedef struct candidate {
    catalog_item item;
    bool has_nan;
    double badness; /* the metric, negated if more is better; NaN if it cannot be best */
    bool examined;
    bool whole;
    bool kept;
} candidate;

typedef struct choice {
    const folder *run;
    const retention_policy *policy;
    ARRAY(candidate) all;
} choice;

ckptd_code retention_check_whole(const folder *run, catalog_item item,
                                 const retention_policy *policy, ckptd_error *error)
{
    if (item.commit >= policy->damaged_from && item.commit <= policy->damaged_to) {
        return error_set(error, CKPTD_ERR_DAMAGED, "a restore passed over %s/%s", run->path,
                         catalog_name(item).text);
    }
    folder checkpoint;
    TRY(folder_open_in(run, catalog_name(item).text, &checkpoint, error));
    manifest gathered;
    const ckptd_code code = manifest_gather(&checkpoint, &gathered, error);
    manifest_free(&gathered);
    folder_close(&checkpoint);
    return code;
}

static double badness_of(const manifest *parsed, const retention_policy *policy)
{
    const ckptd_metric *metric =
        policy->keep_best == 0 ? NULL
                               : meta_find_metric(parsed->meta.metrics, parsed->meta.metric_count,
                                                  policy->best_metric);
    if (metric == NULL || parsed->totals.nan_tensors > 0) {
        return NAN;
    }
    return policy->best_is_max ? -metric->value : metric->value;
}

static ckptd_code gather(choice *self, uint64_t lineage, uint64_t newest, ckptd_error *error)
{
    catalog list;
    TRY(catalog_list(self->run, &list, error));
    bool pushed = true;
    for (size_t i = 0; pushed && list.count > self->policy->keep_last && i < list.count; i++) {
        const catalog_item item = list.items[i];
        manifest parsed;
        if (item.commit > newest || item.is_link ||
            catalog_open(self->run, item, NULL, &parsed, error) != CKPTD_OK) {
            continue;
        }
        const candidate next = {.item = item,
                                .has_nan = parsed.totals.nan_tensors > 0,
                                .badness = badness_of(&parsed, self->policy)};
        pushed = parsed.meta.lineage != lineage || array_push(&self->all, next);
        manifest_free(&parsed);
    }
    catalog_free(&list);
    return pushed ? CKPTD_OK : error_no_memory(error);
}

/* Keeps it, and returns whether it counts. A check that fails for a passing reason then errs on
 * the side of keeping more. */
static bool keep(const choice *self, candidate *each)
{
    if (!each->examined) {
        ckptd_error ignored;
        each->whole =
            retention_check_whole(self->run, each->item, self->policy, &ignored) == CKPTD_OK;
        each->examined = true;
    }
    each->kept = true;
    return each->whole;
}

static void keep_newest(const choice *self, uint64_t count, bool without_nan)
{
    for (size_t i = self->all.count; count > 0 && i-- > 0;) {
        candidate *each = &self->all.items[i];
        count -= !(without_nan && each->has_nan) && keep(self, each);
    }
}

static int by_commit(const void *left, const void *right)
{
    return COMPARE(((const candidate *)left)->item.commit, ((const candidate *)right)->item.commit);
}

static int by_step(const void *left, const void *right)
{
    const int order =
        COMPARE(((const candidate *)left)->item.step, ((const candidate *)right)->item.step);
    return order != 0 ? order : by_commit(right, left);
}

/* Of equals, the first to get there stays best. */
static int by_badness(const void *left, const void *right)
{
    const double a = ((const candidate *)left)->badness;
    const double b = ((const candidate *)right)->badness;
    const int order = isnan(a) || isnan(b) ? COMPARE(!isnan(b), !isnan(a)) : COMPARE(a, b);
    return order != 0 ? order : by_commit(left, right);
}

static void sort(const choice *self, int (*compare)(const void *, const void *))
{
    qsort(self->all.items, self->all.count, sizeof *self->all.items, compare);
}

static void keep_best(const choice *self)
{
    sort(self, by_badness);
    uint64_t count = self->policy->keep_best;
    for (size_t i = 0; count > 0 && i < self->all.count && !isnan(self->all.items[i].badness);
         i++) {
        count -= keep(self, &self->all.items[i]);
    }
}

/* A step that was saved twice keeps its later commit, unless that one is damaged. */
static void keep_milestones(const choice *self)
{
    sort(self, by_step);
    int64_t served_step = -1;
    for (size_t i = 0; self->policy->keep_every > 0 && i < self->all.count; i++) {
        candidate *each = &self->all.items[i];
        const int64_t step = each->item.step;
        if ((uint64_t)step % self->policy->keep_every == 0 && step != served_step) {
            each->kept = true;
            const bool has_rival = i + 1 < self->all.count && each[1].item.step == step;
            served_step = has_rival && keep(self, each) ? step : -1;
        }
    }
}

static ckptd_code list_rest(const choice *self, catalog *doomed, ckptd_error *error)
{
    label_list labels;
    ckptd_code code = label_list_read(self->run, &labels, error);
    sort(self, by_commit);
    for (size_t i = 0; code == CKPTD_OK && i < self->all.count; i++) {
        candidate *each = &self->all.items[i];
        for (size_t k = 0; !each->kept && k < labels.count; k++) {
            each->kept = label_points_at(&labels.items[k], each->item);
        }
        if (!each->kept && !array_push(doomed, each->item)) {
            code = error_no_memory(error);
        }
    }
    label_list_free(&labels);
    return code;
}

ckptd_code retention_choose(const folder *run, const retention_policy *policy, uint64_t lineage,
                            uint64_t newest, catalog *doomed, ckptd_error *error)
{
    *doomed = (catalog){0};
    if (!meta_policy_prunes(policy)) {
        return CKPTD_OK;
    }
    choice self = {.run = run, .policy = policy};
    ckptd_code code = gather(&self, lineage, newest, error);
    if (code == CKPTD_OK && self.all.count > 0) {
        keep_newest(&self, size_max(policy->keep_last, 1), false);
        keep_newest(&self, 1, true);
        keep_best(&self);
        keep_milestones(&self);
        code = list_rest(&self, doomed, error);
    }
    free(self.all.items);
    if (code != CKPTD_OK) {
        catalog_free(doomed);
    }
    return code;
}

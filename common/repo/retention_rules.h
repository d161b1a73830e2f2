/* The rules of retention, as a pure function: a policy and the facts about a run's checkpoints go
 * in, and a decision for each comes out. retention.h gathers the facts from a directory. */
#ifndef CKPTD_REPO_RETENTION_RULES_H
#define CKPTD_REPO_RETENTION_RULES_H

#include "common/format/meta.h"

typedef enum retention_integrity {
    RETENTION_UNCHECKED,
    RETENTION_WHOLE,
    RETENTION_BROKEN /* it may be kept, but never in another's place */
} retention_integrity;

typedef enum retention_decision {
    RETENTION_PRUNE,
    RETENTION_KEEP,
    RETENTION_CHECK /* keep it, and others go on the assumption that it is whole: find that out */
} retention_decision;

typedef struct retention_item {
    size_t position; /* in commit order */
    int64_t step;
    double metric; /* the policy's best_metric; NaN if it has none */
    bool has_nan;
    retention_integrity integrity;

    retention_decision decision; /* the output */
} retention_item;

/* Decides each item of one lineage. They come, and are left, in commit order. Whatever the policy,
 * it keeps the newest whole one, and the newest whole one without NaN.
 *
 * Checking a checkpoint is dear, so items may come unchecked. Returns how many are RETENTION_CHECK.
 * Nothing may be pruned until that is 0: fill in their integrity, and call it again. */
size_t retention_rules_decide(const retention_policy *policy, retention_item *items, size_t count);

#endif

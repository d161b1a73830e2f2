/* Removing a label or a step because the user asked. */
#ifndef CKPTD_REPO_REMOVAL_H
#define CKPTD_REPO_REMOVAL_H

#include "common/repo/catalog.h"

typedef struct removal {
    const char *label;    /* NULL to remove `step` */
    bool with_checkpoint; /* also the label's checkpoint, unless it has another label */
    int64_t step;         /* every commit of it in the lineage, with their labels */
    uint64_t lineage;
    retention_policy policy; /* only for what it says is damaged */
} removal;

/* Moves them into the epoch, durably; trash_empty deletes them. What is not there is fine. It
 * refuses to take the lineage's last whole checkpoint, or its last without NaN, and then removes
 * nothing. */
ckptd_code removal_apply(const folder *run, const char *epoch_path, const removal *asked,
                         ckptd_error *error);

#endif

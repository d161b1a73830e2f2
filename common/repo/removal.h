/* Removing a label, a name or a step because the job asked. */
#ifndef CKPTD_REPO_REMOVAL_H
#define CKPTD_REPO_REMOVAL_H

#include "common/repo/naming.h"

typedef struct removal {
    const char *label;    /* a label or a member's name; NULL to remove `step` */
    bool with_checkpoint; /* also the label's checkpoint, unless another link keeps it */
    bool displaced;       /* instead, the members that have lost that name and that no link keeps */
    bool releases;        /* see below */
    int64_t step;         /* every commit of it in the lineage, with their labels */
    uint64_t lineage;
    retention_policy policy; /* unless it releases, only for what it says is damaged */
} removal;

/* Moves them into the epoch, durably; trash_empty deletes them. What is not there is fine, and only
 * members of the lineage go. It refuses to take the lineage's last whole checkpoint, or its last
 * without NaN, and then removes nothing; displaced ones stay without a word.
 *
 * A release is for a framework that rotates by name. It frees the name, unless `displaced` is set,
 * and then prunes by the policy those members of the lineage that have their default names. The
 * others count, and stay. What must stay is no error. A lineage of 0 has no members. */
ckptd_code removal_apply(const namer *writer, const removal *asked, ckptd_error *error);

#endif

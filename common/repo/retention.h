/* Which checkpoints of a run a policy lets go. retention_rules.h has the rules. */
#ifndef CKPTD_REPO_RETENTION_H
#define CKPTD_REPO_RETENTION_H

#include "common/repo/catalog.h"

/* Lists in `expired`, oldest first, the folders that `policy` does not keep, among the members of
 * `lineage` up to the commit `newest`. A link, or one whose manifest cannot be read, is neither
 * counted nor listed. The catalog must be listed. The caller frees expired->items. */
ckptd_code retention_choose(const folder *run, catalog *list, const retention_policy *policy,
                            uint64_t lineage, uint64_t newest, catalog_items *expired,
                            ckptd_error *error);

/* The newest checkpoint without known damage that will be kept beside the save `next`, or NULL. It
 * reads no checkpoint, and assumes that `next` has no NaN, is not the best, and moves no label. */
ckptd_code retention_foresee(const folder *run, const catalog *list, const save_meta *next,
                             catalog_item **survivor, ckptd_error *error);

/* As trash_put, but any that has been given a link meanwhile stays. */
ckptd_code retention_prune(const folder *run, const char *trash_path, catalog_items *expired,
                           ckptd_error *error);

/* Adds to the catalog's links those in the folders beside the checkpoints, such as run/pinned/. */
ckptd_code retention_add_inner_links(const folder *run, catalog *list, ckptd_error *error);

/* Checks that a checkpoint is good enough to be kept in another's place. Its chunks are not read,
 * so call damage_mark first. */
ckptd_code retention_check_whole(const folder *run, catalog_item *item,
                                 const retention_policy *policy, ckptd_error *error);

#endif

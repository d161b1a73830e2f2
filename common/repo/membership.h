/* Which checkpoints are the run's own, and their order, as a pure function of what was read. */
#ifndef CKPTD_REPO_MEMBERSHIP_H
#define CKPTD_REPO_MEMBERSHIP_H

#include "common/repo/catalog_item.h"
#include "common/repo/run_id.h"

/* Gives each item its membership, its commit number and its duplicate_of, and sorts them, oldest
 * first. A duplicate comes before the folder that stands for it.
 *
 * Returns the membership of those that "the latest" is chosen from: CKPTD_MEMBER, or CKPTD_COPIED
 * in a run that has only copies. */
ckptd_membership membership_assign(catalog_item **items, size_t count, const run_id *run);

/* Whether two members cannot both be of one history. A copy of a whole run keeps its id, so one of
 * them was saved in such a copy, and brought here. */
bool membership_are_rivals(const catalog_item *a, const catalog_item *b);

/* Whether checkpoints that name no run count as this one's. */
bool membership_adopts_format_1(catalog_item *const *items, size_t count, const run_id *run);

#endif

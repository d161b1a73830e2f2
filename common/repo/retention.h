/* Which checkpoints of a run a policy lets go. retention_rules.h has the rules. */
#ifndef CKPTD_REPO_RETENTION_H
#define CKPTD_REPO_RETENTION_H

#include "common/repo/catalog.h"

/* Lists in `expired`, oldest first, the checkpoints that `policy` does not keep, among those of
 * `lineage` up to the commit `newest`. A link, or one whose manifest cannot be read, is neither
 * counted nor listed. On failure there is nothing to free. */
ckptd_code retention_choose(const folder *run, const retention_policy *policy, uint64_t lineage,
                            uint64_t newest, catalog *expired, ckptd_error *error);

/* Checks that a checkpoint is good enough to be kept in another's place. Its chunks are not read.
 */
ckptd_code retention_check_whole(const folder *run, catalog_item item,
                                 const retention_policy *policy, ckptd_error *error);

#endif

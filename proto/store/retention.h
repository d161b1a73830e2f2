/* Which checkpoints a policy lets go. */
#ifndef CKPTD_STORE_RETENTION_H
#define CKPTD_STORE_RETENTION_H

#include "proto/store/catalog.h"

/* Lists in `doomed` the checkpoints that `policy` does not keep, among those of `lineage` up to
 * the commit `newest`. The newest of them is always kept, and one whose manifest cannot be read is
 * neither counted nor listed. One that is known to be damaged is not counted. On failure there is
 * nothing to free. */
ckptd_code retention_choose(const folder *run, const retention_policy *policy, uint64_t lineage,
                            uint64_t newest, catalog *doomed, ckptd_error *error);

#endif

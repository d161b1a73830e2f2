/* Per-rank tensors, of which an export takes those of rank 0. */
#ifndef CKPTD_LIB_EXPORT_RANKS_H
#define CKPTD_LIB_EXPORT_RANKS_H

#include "common/util/error.h"

/* Fails if a tensor below `key` is only another rank's. Warns if the ranks hold different values
 * there, or if another rank has weights of its own elsewhere. */
ckptd_code ranks_check(const ckptd_reader *reader, const char *key, const ckptd_hooks *hooks,
                       ckptd_error *error);

#endif

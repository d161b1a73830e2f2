/* Sharing the writing of replicated tensors among the ranks that hold them. */
#ifndef CKPTD_LIB_REPLICAS_H
#define CKPTD_LIB_REPLICAS_H

#include "proto/base/error.h"

/* Gives each replica to the rank of its group that has the fewest bytes so far, which every rank
 * works out alike. Afterwards `replica` is 0 for those that this rank writes, and 1 for its copies.
 */
ckptd_code replicas_assign(ckptd_tensor *tensors, size_t count, uint32_t world_size,
                           ckptd_error *error);

#endif

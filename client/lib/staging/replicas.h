/* The rules for the replicas in one rank's save. */
#ifndef CKPTD_LIB_STAGING_REPLICAS_H
#define CKPTD_LIB_STAGING_REPLICAS_H

#include "common/util/error.h"

/* Checks that the rank has one possible number in each group, so that all of a group's tensors are
 * written by the same rank. */
ckptd_code replicas_check(const ckptd_tensor *tensors, size_t count, uint32_t world_size,
                          ckptd_error *error);

#endif

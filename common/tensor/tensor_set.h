/* The rules that the tensors of one save must keep among themselves. */
#ifndef CKPTD_TENSOR_TENSOR_SET_H
#define CKPTD_TENSOR_TENSOR_SET_H

#include "common/util/error.h"

/* Checks the tensors of one rank's save: each alone, that only the shards of one tensor share a
 * name, and that aliases resolve. *further_shards is how many have the name of an earlier one. */
ckptd_code tensor_set_check(const ckptd_tensor *tensors, size_t count, uint32_t ranks,
                            size_t *further_shards, ckptd_error *error);

#endif

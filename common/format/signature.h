/* A number that stands for the names, dtypes and shapes of a rank's tensors, in any order. Saves of
 * one model have the same. Opaque entries do not count, since their sizes vary. */
#ifndef CKPTD_FORMAT_SIGNATURE_H
#define CKPTD_FORMAT_SIGNATURE_H

#include "common/format/manifest.h"

uint64_t signature_of_tensors(const ckptd_tensor *tensors, size_t count);

/* Of rank 0's part of a checkpoint. A capture's is that of the tensors that rank 0 staged. */
ckptd_code signature_read(store checkpoint, const manifest *root, uint64_t *signature,
                          ckptd_error *error);

#endif

/* Taking in the caller's structs, which may come from an older or a newer ckptd.h. */
#ifndef CKPTD_LIB_BASE_ABI_H
#define CKPTD_LIB_BASE_ABI_H

#include <stdbool.h>

#include "common/util/error.h"

/* Copies `given`, which starts with its size and may be NULL, into `ours`. Fields that the caller
 * does not know become zero; fields that this release does not know must be zero. */
ckptd_code abi_import(void *ours, size_t our_bytes, const void *given, const char *type,
                      ckptd_error *error);

/* Copies as much of `ours` as `given` has room for. */
void abi_export(void *given, const void *ours, size_t our_bytes);

/* The same for an array of tensors; the caller frees *ours. With `needs_data`, it also checks that
 * each says where its bytes are. */
ckptd_code abi_import_tensors(const ckptd_tensor *given, size_t count, bool needs_data,
                              ckptd_tensor **ours, ckptd_error *error);

/* Every public function starts with this, so that `error` is never NULL below it. */
#define ERROR_OR_SPARE(error) \
    ckptd_error spare_error_; \
    (error) = (error) != NULL ? (error) : &spare_error_

/* Importing drops CKPTD_DEFERRED, which means nothing to a reader or to the format. This gives the
 * flags of one of the tensors that were imported. */
uint32_t abi_tensor_flags(const ckptd_tensor *given, size_t index);

#endif

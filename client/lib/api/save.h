/* Saving tensors that are not in memory, for the project's own programs. */
#ifndef CKPTD_LIB_API_SAVE_H
#define CKPTD_LIB_API_SAVE_H

#include "ckptd.h"

/* `read` puts bytes [offset, offset + size_bytes) of tensor number `index` straight into the slot,
 * on the thread that saves. If it fails, so does the save, and nothing is committed. */
typedef struct save_supplier {
    ckptd_code (*read)(void *user, size_t index, uint64_t offset, void *target, uint64_t size_bytes,
                       ckptd_error *error);
    void *user;
} save_supplier;

/* ckptd_save. With a supplier, the tensors are the host's and no replicas, `data` is not read, and
 * no slot is warmed for a further save. `error` is not NULL. */
ckptd_code save_supplied(ckptd *handle, int64_t step, const ckptd_tensor *tensors, size_t count,
                         const ckptd_save_options *options, const save_supplier *supplier,
                         ckptd_ticket *ticket, ckptd_error *error);

#endif

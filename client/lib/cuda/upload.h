/* Copies decoded chunks to CUDA devices through a few pinned buffers. The rules at the top of
 * staging.h hold here too. */
#ifndef CKPTD_LIB_CUDA_UPLOAD_H
#define CKPTD_LIB_CUDA_UPLOAD_H

#include "ckptd.h"

typedef struct cuda_upload cuda_upload;

/* Prepares to write the CKPTD_CUDA tensors among `tensors`, after the work already queued on
 * their streams. Call it on the caller's thread. There are `lanes` lanes, each used by one thread
 * at a time, and a buffer holds `buffer_bytes`. A wait for the device fails after timeout_ms. */
ckptd_code cuda_upload_begin(const ckptd_tensor *tensors, size_t count, unsigned lanes,
                             size_t buffer_bytes, uint64_t timeout_ms, cuda_upload **upload,
                             ckptd_error *error);

/* Gives the lane `size_bytes` (at most buffer_bytes) of host memory that no copy is reading,
 * waiting for one if need be. The memory is the lane's until it asks again. */
ckptd_code cuda_upload_buffer(cuda_upload *upload, unsigned lane, size_t size_bytes, void **buffer,
                              ckptd_error *error);

/* Queues a copy from `source`, which lies in the lane's latest buffer, to `target` on `device`. */
ckptd_code cuda_upload_send(cuda_upload *upload, unsigned lane, int device, void *target,
                            const void *source, size_t size_bytes, ckptd_error *error);

/* Waits until every copy has landed, and frees `upload`, whatever the result. Call it on the
 * caller's thread, once the lanes are idle. */
ckptd_code cuda_upload_end(cuda_upload *upload, ckptd_error *error);

#endif

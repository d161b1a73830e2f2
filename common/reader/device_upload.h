/* How decoded bytes reach CKPTD_CUDA tensors. The library supplies it, so that the reader itself
 * needs no CUDA. client/lib/cuda/upload.h has the full contract of each call. */
#ifndef CKPTD_READER_DEVICE_UPLOAD_H
#define CKPTD_READER_DEVICE_UPLOAD_H

#include "ckptd.h"

/* `context` is passed to each call. A lane is used by one thread at a time. */
typedef struct device_upload {
    /* Comes first, and only if a read has such tensors. If it succeeds, `end` follows. */
    ckptd_code (*begin)(void *context, const ckptd_tensor *tensors, size_t count, unsigned lanes,
                        size_t buffer_bytes, ckptd_error *error);
    /* Host memory that is the lane's until it asks again. */
    ckptd_code (*buffer)(void *context, unsigned lane, size_t size_bytes, void **buffer,
                         ckptd_error *error);
    /* Queues a copy from within the lane's latest buffer. */
    ckptd_code (*send)(void *context, unsigned lane, int device, void *target, const void *source,
                       size_t size_bytes, ckptd_error *error);
    /* Waits for every copy. */
    ckptd_code (*end)(void *context, ckptd_error *error);
    void *context;
} device_upload;

#endif

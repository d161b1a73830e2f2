/* Reading into CUDA tensors that are not row-major. A chunk of one would take a copy to the device
 * for every few elements. So each slab of it, a box that is one range of its memory, is read into
 * host memory in the device's order, and then copied as it lies. */
#ifndef CKPTD_READER_SLABS_H
#define CKPTD_READER_SLABS_H

#include <stdbool.h>

#include "common/reader/device_upload.h"

/* For a checked tensor. */
bool slabs_are_needed(const ckptd_tensor *tensor);

/* Fills tensors in host memory. */
typedef ckptd_code (*slabs_fetch)(void *context, const ckptd_tensor *slabs, size_t count,
                                  ckptd_error *error);

/* Fills those of `tensors` that need slabs, through the upload's first lane, whose buffers hold
 * CHUNK_BYTES. */
ckptd_code slabs_read(const ckptd_tensor *tensors, size_t count, slabs_fetch fetch, void *context,
                      const device_upload *upload, ckptd_error *error);

/* Sends the bytes of a host tensor to `address` through lane 0 of an upload that has begun. */
ckptd_code slabs_upload(const device_upload *upload, const ckptd_tensor *slab, int device,
                        char *address, ckptd_error *error);

#endif

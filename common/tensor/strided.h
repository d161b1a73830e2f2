/* Copying between row-major order and a dense tensor whose axes lie in another order in memory. */
#ifndef CKPTD_TENSOR_STRIDED_H
#define CKPTD_TENSOR_STRIDED_H

#include <stdbool.h>

#include "common/util/error.h"

typedef struct strided_axis {
    uint64_t extent;
    uint64_t memory_stride; /* both in bytes */
    uint64_t row_stride;
} strided_axis;

/* The axes of a tensor's data in row-major order. Those of extent 1 are left out, and neighbours
 * that are neighbours in memory too are merged. */
typedef struct strided {
    size_t element_bytes;
    uint32_t count;
    strided_axis axes[CKPTD_MAX_DIMS];
} strided;

/* For a checked tensor. False if its data is row-major, whatever its axis_order says; *layout is
 * then undefined. */
bool strided_of(const ckptd_tensor *tensor, strided *layout);

bool strided_equal(const strided *a, const strided *b);

/* These copy the bytes that row-major data would have at [offset, offset + size_bytes), which are
 * whole elements, from the tensor's `data` to `rows` and back. Any alignment is fine. */
void strided_gather(const strided *layout, const void *data, uint64_t offset, uint64_t size_bytes,
                    void *rows);
void strided_scatter(const strided *layout, void *data, uint64_t offset, uint64_t size_bytes,
                     const void *rows);

/* Data that cannot be addressed, such as a device's. `read` puts a range of it in `buffer`, which
 * has room for at least one element. */
typedef struct strided_source {
    ckptd_code (*read)(void *context, uint64_t offset, uint64_t size_bytes, ckptd_error *error);
    void *context;
    const void *buffer;
    uint64_t buffer_bytes;
} strided_source;

ckptd_code strided_gather_from(const strided *layout, const strided_source *source, uint64_t offset,
                               uint64_t size_bytes, void *rows, ckptd_error *error);

#endif

/* The rules for a tensor's description, shared by the client, the daemon and the reader. */
#ifndef CKPTD_TENSOR_TENSOR_H
#define CKPTD_TENSOR_TENSOR_H

#include <stdbool.h>

#include "common/util/error.h"

static inline bool tensor_is_replica(const ckptd_tensor *tensor)
{
    return tensor->replicas > 1;
}

/* Whether it is a replica that another rank writes. */
static inline bool tensor_is_copy(const ckptd_tensor *tensor)
{
    return tensor->replicas > 1 && tensor->replica != 0;
}

static inline bool tensor_is_view(const ckptd_tensor *tensor)
{
    return tensor->alias_of != NULL && tensor->view != NULL;
}

/* Whether a view of that shape stays within so many elements. */
bool tensor_view_fits(const uint64_t *view, const uint64_t *shape, uint32_t ndim,
                      uint64_t elements);

/* The product of `dims`, or 10^15 if it or any of them is that large. */
uint64_t tensor_elements(const uint64_t *dims, uint32_t ndim);

/* How many numbers part_offset and part_extent each hold. */
uint32_t tensor_part_dims(const ckptd_tensor *tensor);

ckptd_code tensor_check_name(const char *name, ckptd_error *error);

/* Checks dtype, shape and part, and gives the size that they imply. *whole tells whether the part
 * is all of the tensor. The error does not name the tensor. */
ckptd_code tensor_measure(const ckptd_tensor *tensor, uint64_t *size_bytes, bool *whole,
                          ckptd_error *error);

/* Checks all of one description but the fields that say where its bytes are. */
ckptd_code tensor_check(const ckptd_tensor *tensor, ckptd_error *error);

typedef struct shape_text {
    char text[160];
} shape_text;

/* "float32[768, 3072]" */
shape_text tensor_describe(ckptd_dtype dtype, uint32_t ndim, const uint64_t *shape);

#endif

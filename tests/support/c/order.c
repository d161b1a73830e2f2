#include "tests/support/c/order.h"

#include <string.h>

void order_lay_out(const ckptd_tensor *tensor, const void *rows, void *data)
{
    const uint64_t *extents = tensor->part == CKPTD_BOX ? tensor->part_extent : tensor->shape;
    const size_t element_bytes = ckptd_dtype_size(tensor->dtype);
    uint64_t index[CKPTD_MAX_DIMS] = {0};
    for (uint64_t at = 0; at < tensor->size_bytes; at += element_bytes) {
        uint64_t place = 0;
        for (uint32_t i = 0; i < tensor->ndim; i++) {
            const uint32_t axis = tensor->axis_order != NULL ? tensor->axis_order[i] : i;
            place = place * extents[axis] + index[axis];
        }
        memcpy((char *)data + place * element_bytes, (const char *)rows + at, element_bytes);
        for (uint32_t axis = tensor->ndim; axis-- > 0 && ++index[axis] == extents[axis];) {
            index[axis] = 0;
        }
    }
}

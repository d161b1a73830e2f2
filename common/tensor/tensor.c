#include "common/tensor/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/util/size.h"
#include "common/util/text.h"

uint32_t tensor_part_dims(const ckptd_tensor *tensor)
{
    return tensor->part == CKPTD_BOX ? tensor->ndim : tensor->part == CKPTD_RANGE;
}

ckptd_code tensor_check_name(const char *name, ckptd_error *error)
{
    if (name == NULL || name[0] == '\0') {
        return error_set(error, CKPTD_ERR_INVALID, "a tensor has no name");
    }
    const size_t length = strnlen(name, CKPTD_MAX_NAME_BYTES + 1);
    if (length > CKPTD_MAX_NAME_BYTES) {
        return error_set(error, CKPTD_ERR_LIMIT, "the name '%.80s...' is longer than %d bytes",
                         name, CKPTD_MAX_NAME_BYTES);
    }
    if (!text_is_utf8(name, length)) {
        return error_set(error, CKPTD_ERR_INVALID, "the name '%s' is not UTF-8", name);
    }
    return CKPTD_OK;
}

uint64_t tensor_elements(const uint64_t *dims, uint32_t ndim)
{
    uint64_t count = 1;
    for (uint32_t i = 0; i < ndim; i++) {
        if (dims[i] >= COUNT_LIMIT) {
            return COUNT_LIMIT;
        }
        if (__builtin_mul_overflow(count, dims[i], &count) || count > COUNT_LIMIT) {
            count = COUNT_LIMIT;
        }
    }
    return count;
}

static ckptd_code count_part(const ckptd_tensor *tensor, uint64_t all, uint64_t *held,
                             ckptd_error *error)
{
    const uint32_t dims = tensor_part_dims(tensor);
    if ((unsigned)tensor->part > CKPTD_RANGE) {
        return error_set(error, CKPTD_ERR_INVALID, "%u is no kind of part", tensor->part);
    }
    if (dims > 0 && (tensor->part_offset == NULL || tensor->part_extent == NULL)) {
        return error_set(error, CKPTD_ERR_INVALID, "its part has no offset or no extent");
    }
    const uint64_t *bounds = tensor->part == CKPTD_BOX ? tensor->shape : &all;
    for (uint32_t i = 0; i < dims; i++) {
        if (!size_fits(tensor->part_offset[i], tensor->part_extent[i], bounds[i])) {
            return error_set(error, CKPTD_ERR_INVALID, "its part reaches outside its shape");
        }
    }
    *held = tensor->part == CKPTD_WHOLE ? all : tensor_elements(tensor->part_extent, dims);
    return CKPTD_OK;
}

ckptd_code tensor_measure(const ckptd_tensor *tensor, uint64_t *size_bytes, bool *whole,
                          ckptd_error *error)
{
    const size_t element_bytes = ckptd_dtype_size(tensor->dtype);
    if (element_bytes == 0) {
        return error_set(error, CKPTD_ERR_INVALID, "%u is no dtype", tensor->dtype);
    }
    if (tensor->ndim > CKPTD_MAX_DIMS) {
        return error_set(error, CKPTD_ERR_LIMIT, "it has %u dimensions, and the limit is %d",
                         tensor->ndim, CKPTD_MAX_DIMS);
    }
    if (tensor->ndim > 0 && tensor->shape == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "it has dimensions but no shape");
    }
    const uint64_t all = tensor_elements(tensor->shape, tensor->ndim);
    uint64_t held = 0;
    TRY(count_part(tensor, all, &held, error));
    if (all >= COUNT_LIMIT || held * element_bytes > CKPTD_MAX_TENSOR_BYTES) {
        return error_set(error, CKPTD_ERR_LIMIT, "%s is past the limit of %s for one tensor",
                         tensor_describe(tensor->dtype, tensor->ndim, tensor->shape).text,
                         text_size(CKPTD_MAX_TENSOR_BYTES).text);
    }
    *size_bytes = held * element_bytes;
    *whole = held == all;
    return CKPTD_OK;
}

static ckptd_code check_axis_order(const ckptd_tensor *tensor, ckptd_error *error)
{
    if (tensor->axis_order == NULL) {
        return CKPTD_OK;
    }
    if (tensor->part == CKPTD_RANGE) {
        return error_set(error, CKPTD_ERR_INVALID, "it is a range, which can have no axis_order");
    }
    bool seen[CKPTD_MAX_DIMS] = {false};
    for (uint32_t i = 0; i < tensor->ndim; i++) {
        const uint32_t axis = tensor->axis_order[i];
        if (axis >= tensor->ndim || seen[axis]) {
            return error_set(error, CKPTD_ERR_INVALID,
                             "its axis_order must have each of the axes 0 to %u once, and has %u%s",
                             tensor->ndim - 1, axis, axis < tensor->ndim ? " twice" : "");
        }
        seen[axis] = true;
    }
    return CKPTD_OK;
}

static ckptd_code check_contents(const ckptd_tensor *tensor, ckptd_error *error)
{
    uint64_t size_bytes = 0;
    bool whole = false;
    TRY(tensor_measure(tensor, &size_bytes, &whole, error));
    if (size_bytes != tensor->size_bytes) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "its size is given as %" PRIu64 " bytes, but %s%s takes %" PRIu64,
                         tensor->size_bytes, whole ? "" : "that part of ",
                         tensor_describe(tensor->dtype, tensor->ndim, tensor->shape).text,
                         size_bytes);
    }
    if (tensor->replica_group >= COUNT_LIMIT) {
        return error_set(error, CKPTD_ERR_INVALID, "its replica_group is not below 10^15");
    }
    if (tensor->flags != 0) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED, "its flags 0x%x are unknown", tensor->flags);
    }
    return check_axis_order(tensor, error);
}

ckptd_code tensor_check(const ckptd_tensor *tensor, ckptd_error *error)
{
    TRY(tensor_check_name(tensor->name, error));
    if (check_contents(tensor, error) != CKPTD_OK) {
        return error_prefix(error, "tensor '%s'", tensor->name);
    }
    return CKPTD_OK;
}

shape_text tensor_describe(ckptd_dtype dtype, uint32_t ndim, const uint64_t *shape)
{
    shape_text out;
    const size_t room = sizeof out.text;
    size_t used = (size_t)snprintf(out.text, room, "%s[", ckptd_dtype_name(dtype));
    uint32_t i = 0;
    for (; i < ndim && used + 32 < room; i++) {
        used +=
            (size_t)snprintf(out.text + used, room - used, "%s%" PRIu64, i ? ", " : "", shape[i]);
    }
    snprintf(out.text + used, room - used, "%s]", i < ndim ? ", ..." : "");
    return out;
}

bool tensor_view_fits(const uint64_t *view, const uint64_t *shape, uint32_t ndim, uint64_t elements)
{
    uint64_t last = view[0];
    for (uint32_t i = 0; i < ndim; i++) {
        const uint64_t reach[] = {shape[i] - 1, view[1 + i]};
        if (shape[i] == 0 || last >= COUNT_LIMIT || view[1 + i] >= COUNT_LIMIT) {
            return false;
        }
        last += tensor_elements(reach, 2);
    }
    return last < elements;
}

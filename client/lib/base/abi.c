#include "client/lib/base/abi.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/size.h"

#define MAX_STRUCT_BYTES 4096

static size_t size_of(const void *given)
{
    size_t size = 0;
    memcpy(&size, given, sizeof size);
    return size;
}

ckptd_code abi_import(void *ours, size_t our_bytes, const void *given, const char *type,
                      ckptd_error *error)
{
    memset(ours, 0, our_bytes);
    if (given == NULL) {
        return CKPTD_OK;
    }
    const size_t given_bytes = size_of(given);
    if (given_bytes < sizeof(size_t) || given_bytes > MAX_STRUCT_BYTES ||
        given_bytes % sizeof(size_t) != 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "a %s has a struct_size of %zu: start from its *_INIT value", type,
                         given_bytes);
    }
    for (size_t at = our_bytes; at < given_bytes; at++) {
        if (((const char *)given)[at] != 0) {
            return error_set(error, CKPTD_ERR_UNSUPPORTED,
                             "a %s sets a field that libckptd " CKPTD_VERSION " does not have",
                             type);
        }
    }
    memcpy(ours, given, size_min(our_bytes, given_bytes));
    return CKPTD_OK;
}

void abi_export(void *given, const void *ours, size_t our_bytes)
{
    const size_t shared_bytes = size_min(size_of(given), our_bytes);
    if (shared_bytes > sizeof(size_t)) {
        memcpy((char *)given + sizeof(size_t), (const char *)ours + sizeof(size_t),
               shared_bytes - sizeof(size_t));
    }
}

static ckptd_code check_place(const ckptd_tensor *tensor, bool needs_data, ckptd_error *error)
{
    const char *name = tensor->name != NULL ? tensor->name : "";
    if (tensor->memory != CKPTD_HOST && tensor->memory != CKPTD_CUDA) {
        return error_set(error, CKPTD_ERR_INVALID, "tensor '%.4096s': %u is no kind of memory",
                         name, tensor->memory);
    }
    if (needs_data && tensor->data == NULL && tensor->size_bytes > 0 && tensor->alias_of == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "tensor '%.4096s': its data is NULL", name);
    }
    return CKPTD_OK;
}

static ckptd_code import_each(const ckptd_tensor *given, size_t count, bool needs_data,
                              ckptd_tensor *ours, ckptd_error *error)
{
    for (size_t i = 0; i < count; i++) {
        const size_t stride = size_of(given);
        const void *next = (const char *)given + i * stride;
        if (size_of(next) != stride) {
            return error_set(error, CKPTD_ERR_INVALID,
                             "tensor %zu has another struct_size than the first: start each from "
                             "CKPTD_TENSOR_INIT",
                             i);
        }
        TRY(abi_import(&ours[i], sizeof *ours, next, "ckptd_tensor", error));
        ours[i].flags &= ~CKPTD_DEFERRED;
        TRY(check_place(&ours[i], needs_data, error));
    }
    return CKPTD_OK;
}

ckptd_code abi_import_tensors(const ckptd_tensor *given, size_t count, bool needs_data,
                              ckptd_tensor **ours, ckptd_error *error)
{
    *ours = NULL;
    if (count > CKPTD_MAX_TENSORS) {
        return error_set(error, CKPTD_ERR_LIMIT, "there are %zu tensors, and the limit is %d",
                         count, CKPTD_MAX_TENSORS);
    }
    if (count > 0 && given == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "count is %zu but tensors is NULL", count);
    }
    ckptd_tensor *copy = calloc(count + 1, sizeof *copy);
    if (copy == NULL) {
        return error_no_memory(error);
    }
    if (import_each(given, count, needs_data, copy, error) != CKPTD_OK) {
        free(copy);
        return error_code(error);
    }
    *ours = copy;
    return CKPTD_OK;
}

uint32_t abi_tensor_flags(const ckptd_tensor *given, size_t index)
{
    const size_t stride = size_of(given);
    uint32_t flags = 0;
    if (stride >= offsetof(ckptd_tensor, flags) + sizeof flags) {
        memcpy(&flags, (const char *)given + index * stride + offsetof(ckptd_tensor, flags),
               sizeof flags);
    }
    return flags;
}

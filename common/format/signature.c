#include "common/format/signature.h"

#include <string.h>

#include "common/format/index_entry.h"

static uint64_t of_tensor(const ckptd_tensor *tensor)
{
    const uint64_t name = hash_bytes(tensor->name, strlen(tensor->name)).low;
    if (tensor->alias_of != NULL) {
        return name;
    }
    if (tensor->dtype == CKPTD_BYTES) {
        return 0;
    }
    uint64_t fields[2 + CKPTD_MAX_DIMS] = {name, (uint64_t)tensor->dtype};
    for (uint32_t i = 0; i < tensor->ndim; i++) {
        fields[2 + i] = tensor->shape[i];
    }
    return hash_bytes(fields, (2 + tensor->ndim) * sizeof *fields).low;
}

uint64_t signature_of_tensors(const ckptd_tensor *tensors, size_t count)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += of_tensor(&tensors[i]);
    }
    return sum;
}

static ckptd_code add_line(void *context, json_in *in, const cJSON *object, index_entry *line)
{
    (void)object;
    *(uint64_t *)context += of_tensor(&line->tensor);
    return in->code;
}

ckptd_code signature_read(store checkpoint, const manifest *root, uint64_t *signature,
                          ckptd_error *error)
{
    static const index_entry_handlers handlers = {.on_tensor = add_line};
    *signature = root->meta.signature;
    if (root->meta.is_capture) {
        return CKPTD_OK;
    }
    uint64_t sum = 0;
    TRY(index_entry_read_all(checkpoint, 0, &root->indexes[0], &handlers, &sum, error));
    *signature = sum;
    return CKPTD_OK;
}

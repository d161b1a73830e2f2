#include "common/format/required_file.h"

#include <inttypes.h>

ckptd_code required_file_open_any_size(const folder *checkpoint, const char *name, file *opened,
                                       uint64_t *size_bytes, ckptd_error *error)
{
    const ckptd_code code = file_open(checkpoint, name, opened, size_bytes, error);
    return code == CKPTD_ERR_NOT_FOUND
               ? error_set(error, CKPTD_ERR_DAMAGED, "%s/%s is missing", checkpoint->path, name)
               : code;
}

ckptd_code required_file_open(const folder *checkpoint, const char *name, uint64_t size_bytes,
                              file *opened, ckptd_error *error)
{
    uint64_t found_bytes = 0;
    TRY(required_file_open_any_size(checkpoint, name, opened, &found_bytes, error));
    if (found_bytes == size_bytes) {
        return CKPTD_OK;
    }
    file_close(opened);
    error_format(error, CKPTD_ERR_DAMAGED, "it has %" PRIu64 " bytes instead of %" PRIu64,
                 found_bytes, size_bytes);
    return required_file_blame(opened, error);
}

ckptd_code required_file_blame(const file *opened, ckptd_error *error)
{
    return error_prefix(error, "%s/%s%s", opened->parent->path, opened->name,
                        error->code == CKPTD_ERR_DAMAGED ? " is damaged" : "");
}

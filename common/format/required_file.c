#include "common/format/required_file.h"

#include <inttypes.h>

#include "common/util/size.h"

ckptd_code required_file_open_any_size(store checkpoint, const char *name, store_object *opened,
                                       ckptd_error *error)
{
    const ckptd_code code = store_open(checkpoint, name, opened, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return error_set(error, CKPTD_ERR_DAMAGED, "%s is missing",
                         store_path_of(checkpoint, name).text);
    }
    return code;
}

ckptd_code required_file_open(store checkpoint, const char *name, uint64_t size_bytes,
                              store_object *opened, ckptd_error *error)
{
    TRY(required_file_open_any_size(checkpoint, name, opened, error));
    if (opened->size_bytes == size_bytes) {
        return CKPTD_OK;
    }
    store_close(opened);
    error_format(error, CKPTD_ERR_DAMAGED, "it has %" PRIu64 " bytes instead of %" PRIu64,
                 opened->size_bytes, size_bytes);
    return required_file_blame(opened, error);
}

ckptd_code required_file_hash(const store_object *opened, const file_pass *pass, hash128 *hash,
                              ckptd_error *error)
{
    if (pass->bypasses_cache) {
        store_bypass_cache(opened);
    }
    hash_stream stream;
    hash_start(&stream);
    for (uint64_t at = 0; at < opened->size_bytes; at += pass->read_bytes) {
        char *bytes = pass->keeps_all ? pass->buffer + at : pass->buffer;
        const size_t size_bytes = size_min(opened->size_bytes - at, pass->read_bytes);
        TRY(store_read(opened, bytes, size_bytes, at, error));
        hash_update(&stream, bytes, size_bytes);
        if (pass->on_read != NULL) {
            TRY(pass->on_read(pass->context, bytes, size_bytes, at, error));
        }
    }
    *hash = hash_digest(&stream);
    return CKPTD_OK;
}

ckptd_code required_file_check(store checkpoint, const char *name, const file_record *record,
                               const file_pass *pass, ckptd_error *error)
{
    store_object opened;
    TRY(required_file_open(checkpoint, name, record->size_bytes, &opened, error));
    hash128 hash;
    const ckptd_code code = required_file_hash(&opened, pass, &hash, error);
    store_close(&opened);
    TRY(code);
    if (!hash_equal(hash, record->hash)) {
        error_format(error, CKPTD_ERR_DAMAGED, "its hash is wrong");
        return required_file_blame(&opened, error);
    }
    return CKPTD_OK;
}

ckptd_code required_file_blame(const store_object *opened, ckptd_error *error)
{
    return error_prefix(error, "%s%s", store_path_of(opened->from, opened->key).text,
                        error->code == CKPTD_ERR_DAMAGED ? " is damaged" : "");
}

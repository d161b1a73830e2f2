#include "common/repo/trash.h"

ckptd_code trash_put(const folder *run, const char *epoch_path, const catalog *expired,
                     ckptd_error *error)
{
    ckptd_code result = CKPTD_OK;
    for (size_t i = 0; i < expired->count; i++) {
        const short_name name = catalog_name(expired->items[i]);
        if (folder_rename(run, name.text, name_in(epoch_path, name.text).text, error) != CKPTD_OK) {
            result = error_code(error);
        }
    }
    return result;
}

ckptd_code trash_empty(const folder *run, const folder *epoch, ckptd_error *error)
{
    TRY(folder_remove(epoch, NAME_DISCARDED, error));
    catalog list;
    TRY(catalog_list(epoch, &list, error));
    ckptd_code code = list.count == 0 ? CKPTD_OK : folder_sync(run, error);
    for (size_t i = 0; code == CKPTD_OK && i < list.count; i++) {
        code = folder_remove(epoch, catalog_name(list.items[i]).text, error);
    }
    catalog_free(&list);
    return code;
}

#include "proto/store/commit.h"

#include <stdio.h>

static ckptd_code write_manifest(const folder *save, commit_result *result, ckptd_error *error)
{
    manifest gathered;
    TRY(manifest_gather(save, &gathered, error));
    result->item.step = gathered.meta.step;
    result->totals = gathered.totals;
    const ckptd_code code = manifest_publish(save, &gathered, error);
    manifest_free(&gathered);
    return code;
}

ckptd_code commit_save(const folder *run, const char *epoch_path, uint64_t sequence,
                       const folder *save, commit_result *result, ckptd_error *error)
{
    TRY(write_manifest(save, result, error));
    TRY(folder_sync(save, error));

    catalog list;
    TRY(catalog_list(run, &list, error));
    result->item.commit = list.next_commit;
    catalog_free(&list);
    if (result->item.commit >= COUNT_LIMIT) {
        return error_set(error, CKPTD_ERR_LIMIT, "a name in %s has the last commit number",
                         run->path);
    }

    char path[2 * sizeof(short_name)];
    snprintf(path, sizeof path, "%s/%s", epoch_path, name_number(sequence).text);
    TRY(folder_rename(run, path, catalog_name(result->item).text, error));
    return folder_sync(run, error);
}

ckptd_code commit_discard(const folder *epoch, uint64_t sequence, ckptd_error *error)
{
    const short_name name = name_number(sequence);
    char index_path[2 * sizeof(short_name)];
    snprintf(index_path, sizeof index_path, "%s/%s", name.text, name_index(0).text);
    TRY(folder_remove(epoch, index_path, error));
    return folder_remove(epoch, name.text, error);
}

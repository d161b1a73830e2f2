#include "proto/store/commit.h"

#include "proto/store/label.h"

static ckptd_code commit_gathered(const folder *run, const char *epoch_path, uint64_t sequence,
                                  const folder *save, const manifest *gathered,
                                  commit_result *result, ckptd_error *error)
{
    *result = (commit_result){.item.step = gathered->meta.step, .totals = gathered->totals};
    TRY(manifest_publish(save, gathered, error));
    TRY(folder_sync(save, error));

    catalog list;
    TRY(catalog_list(run, &list, error));
    result->item.commit = list.next_commit;
    catalog_free(&list);
    if (result->item.commit >= COUNT_LIMIT) {
        return error_set(error, CKPTD_ERR_LIMIT, "a name in %s has the last commit number",
                         run->path);
    }

    TRY(label_draft(run, epoch_path, &gathered->meta, result->item, error));
    TRY(folder_rename(run, name_in(epoch_path, name_number(sequence).text).text,
                      catalog_name(result->item).text, error));
    return folder_sync(run, error);
}

ckptd_code commit_save(const folder *run, const char *epoch_path, uint64_t sequence,
                       const folder *save, commit_result *result, ckptd_error *error)
{
    manifest gathered;
    TRY(manifest_gather(save, &gathered, error));
    const ckptd_code code =
        commit_gathered(run, epoch_path, sequence, save, &gathered, result, error);
    manifest_free(&gathered);
    return code;
}

ckptd_code commit_discard(const folder *run, const char *epoch_path, uint64_t sequence,
                          ckptd_error *error)
{
    struct stat status;
    TRY(folder_stat(run, epoch_path, &status, error));
    const inner_path save = name_in(epoch_path, name_number(sequence).text);
    const inner_path discarded = name_in(epoch_path, NAME_DISCARDED);
    TRY(folder_remove(run, discarded.text, error));
    const ckptd_code code = folder_rename(run, save.text, discarded.text, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return CKPTD_OK;
    }
    /* On a full disk even the rename may fail. */
    return folder_remove(run, code == CKPTD_OK ? discarded.text : save.text, error);
}

/* A commit, once every rank's part is synced in the save's folder:
 *
 *     read the indexes, and check that all files are there and that the ranks' parts fit together
 *     -> publish the manifest -> sync the folder -> take the next commit number -> draft the labels
 *     -> rename the folder into the run -> sync the run
 *
 * The rename is the commit. A failure or a crash before it leaves only a folder in the epoch, which
 * the caller discards or recovery commits. After it, the checkpoint is whole and listed, and a
 * failed sync means only that it may not survive power loss. */
#include "common/repo/commit.h"

#include <assert.h>

#include "common/format/coverage.h"
#include "common/repo/label.h"
#include "common/store/posix.h"

/* Drafts that a dead daemon left must not become part of a checkpoint. */
static ckptd_code remove_drafts(const folder *save, ckptd_error *error)
{
    folder_items list;
    TRY(folder_list(save, &list, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < list.count; i++) {
        if (file_is_draft(list.items[i].name)) {
            code = folder_remove(save, list.items[i].name, error);
        }
    }
    folder_items_free(&list);
    return code;
}

/* The rename goes by name. If one rank has just failed the save, another that does not see that yet
 * may have made a new folder of that name, which must not pass for the checkpoint. */
static ckptd_code check_renamed(const folder *run, const char *from, const char *to,
                                ckptd_error *error)
{
    struct stat status;
    const ckptd_code code = folder_stat(run, name_in(to, NAME_MANIFEST).text, &status, error);
    if (code != CKPTD_ERR_NOT_FOUND) {
        return code;
    }
    TRY(folder_rename(run, to, from, error));
    return error_set(error, CKPTD_ERR_RANKS, "another rank failed it during the commit");
}

static ckptd_code commit_gathered(const folder *run, const char *epoch_path, const char *name,
                                  const folder *save, manifest *gathered, commit_result *result,
                                  ckptd_error *error)
{
    assert(gathered->meta.ranks > 0 && gathered->indexes != NULL);
    *result = (commit_result){.item.step = gathered->meta.step, .totals = gathered->totals};
    if (gathered->meta.ranks > 1) {
        TRY(coverage_check(posix_store(save), gathered->meta.ranks, &gathered->has_shard_sets,
                           error));
    }
    TRY(remove_drafts(save, error));
    TRY(manifest_publish(save, gathered, error));
    TRY(folder_sync(save, error));

    catalog list;
    TRY(catalog_list(run, &list, error));
    result->item.commit = list.next_commit;
    assert(list.count == 0 || list.items[list.count - 1].commit < result->item.commit);
    catalog_free(&list);
    if (result->item.commit >= COUNT_LIMIT) {
        return error_set(error, CKPTD_ERR_LIMIT, "a name in %s has the last commit number",
                         run->path);
    }

    TRY(label_draft(run, epoch_path, &gathered->meta, result->item, error));
    const inner_path from = name_in(epoch_path, name);
    const short_name to = catalog_name(result->item);
    TRY(folder_rename(run, from.text, to.text, error));
    if (gathered->meta.ranks > 1) {
        TRY(check_renamed(run, from.text, to.text, error));
    }
    return folder_sync(run, error);
}

ckptd_code commit_save(const folder *run, const char *epoch_path, const char *name,
                       const folder *save, commit_result *result, ckptd_error *error)
{
    manifest gathered;
    TRY(manifest_gather(posix_store(save), &gathered, error));
    const ckptd_code code = commit_gathered(run, epoch_path, name, save, &gathered, result, error);
    manifest_free(&gathered);
    return code;
}

ckptd_code commit_discard(const folder *run, const char *epoch_path, const char *name,
                          ckptd_error *error)
{
    struct stat status;
    TRY(folder_stat(run, epoch_path, &status, error));
    const inner_path save = name_in(epoch_path, name);
    const inner_path discarded = name_in(epoch_path, NAME_DISCARDED);
    TRY(folder_remove(run, discarded.text, error));
    const ckptd_code code = folder_rename(run, save.text, discarded.text, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return CKPTD_OK;
    }
    /* On a full disk even the rename may fail. */
    return folder_remove(run, code == CKPTD_OK ? discarded.text : save.text, error);
}

ckptd_code commit_find(const folder *run, const save_meta *meta, bool *found, commit_result *result,
                       ckptd_error *error)
{
    catalog list;
    *found = false;
    TRY(catalog_list(run, &list, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = list.count; code == CKPTD_OK && !*found && i-- > 0;) {
        if (list.items[i].step != meta->step) {
            continue;
        }
        manifest parsed;
        code = catalog_open(run, list.items[i], NULL, &parsed, error);
        if (code == CKPTD_OK) {
            *found = meta_is_same_save(&parsed.meta, meta);
            *result = (commit_result){list.items[i], parsed.totals};
            manifest_free(&parsed);
        } else if (!catalog_failure_may_pass(code)) {
            code = CKPTD_OK;
        }
    }
    catalog_free(&list);
    return code;
}

/* A commit, once every rank's part is synced in the save's folder:
 *
 *     read the indexes, and check that all files are there and that the ranks' parts fit together
 *     -> take the next commit number and the run's id -> publish the manifest -> sync the folder
 *     -> record the intent to give it further names -> rename the folder into the run -> sync the
 * run
 *
 * The rename is the commit. A failure or a crash before it leaves only a folder in the epoch, which
 * the caller discards or recovery commits. After it, the checkpoint is whole and listed, and a
 * failed sync means only that it may not survive power loss. */
#include "common/repo/commit.h"

#include <assert.h>

#include "common/format/coverage.h"
#include "common/repo/membership.h"
#include "common/repo/naming.h"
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

typedef struct committer {
    const folder *run;
    catalog *list;
    const char *epoch_path;
    inner_path save_path;
    const folder *save;
    manifest gathered;
} committer;

static ckptd_code ensure_run_id(const committer *self, ckptd_error *error)
{
    catalog *list = self->list;
    if (list->id_is_stored) {
        run_id_refresh(self->run);
        return CKPTD_OK;
    }
    if (!run_id_is_set(&list->id)) {
        const bool adopts = membership_adopts_format_1(list->items, list->count, &list->id);
        list->id = (run_id){token_make(), adopts};
    }
    return run_id_write(self->run, self->save, self->save_path.text, &list->id, error);
}

/* Adds to the manifest what only the run can tell. */
static ckptd_code stamp(committer *self, ckptd_error *error)
{
    const catalog *list = self->list;
    for (size_t i = 0; i < list->count; i++) {
        const catalog_item *item = list->items[i];
        if (item->membership != CKPTD_RENAMED && item->stored_commit == 0 &&
            catalog_failure_may_pass(item->status)) {
            return error_set(error, item->status, "%s", item->problem); /* its number is unknown */
        }
        self->gathered.follows_format_1 |=
            item->root.version == 1 && item->naming == NAMING_DEFAULT;
    }
    if (list->next_commit >= COUNT_LIMIT) {
        return error_set(error, CKPTD_ERR_LIMIT, "a name in %s has the last commit number",
                         self->run->path);
    }
    TRY(ensure_run_id(self, error));
    /* A lineage is numbered by its first commit, and may have been chosen to leave a gap. */
    self->gathered.commit = size_max(list->next_commit, self->gathered.meta.lineage);
    self->gathered.run = list->id.id;
    return CKPTD_OK;
}

static ckptd_code intend(const committer *self, ckptd_error *error)
{
    folder epoch;
    TRY(folder_open_in(self->run, self->epoch_path, &epoch, error));
    epoch.mode = self->save->mode;
    const ckptd_code code = naming_intend(&epoch, self->gathered.meta.sequence, error);
    folder_close(&epoch);
    return code;
}

static ckptd_code rename_into_run(const committer *self, entry_name *place, ckptd_error *error)
{
    const save_meta *meta = &self->gathered.meta;
    const bool has_further_names = meta->label_count > 0 || meta->second_name != NULL;
    if (has_further_names) {
        TRY(intend(self, error));
    }
    entry_name target;
    if (meta->name != NULL &&
        label_read(self->run, meta->name, &target, error) == CKPTD_ERR_NOT_FOUND &&
        folder_rename(self->run, self->save_path.text, meta->name, error) == CKPTD_OK) {
        *place = name_entry(meta->name);
        return CKPTD_OK;
    }
    if (meta->name != NULL && !has_further_names) {
        TRY(intend(self, error));
    }
    *place = name_entry(name_checkpoint(self->gathered.commit, meta->step).text);
    return folder_rename(self->run, self->save_path.text, place->text, error);
}

static ckptd_code commit_gathered(committer *self, commit_result *result, ckptd_error *error)
{
    manifest *gathered = &self->gathered;
    assert(gathered->meta.ranks > 0 && gathered->indexes != NULL);
    if (gathered->meta.ranks > 1) {
        TRY(coverage_check(posix_store(self->save), gathered->meta.ranks, &gathered->has_shard_sets,
                           error));
    }
    TRY(remove_drafts(self->save, error));
    TRY(catalog_refresh(self->run, self->list, error));
    /* The open folder may be a checkpoint by now, and must keep its manifest. */
    if (catalog_find_save(self->list, &gathered->meta) != NULL) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "another job has committed it");
    }
    TRY(stamp(self, error));
    TRY(manifest_publish(self->save, gathered, error));
    TRY(folder_sync(self->save, error));

    *result = (commit_result){.commit = gathered->commit, .totals = gathered->totals};
    TRY(rename_into_run(self, &result->name, error));
    if (gathered->meta.ranks > 1) {
        TRY(check_renamed(self->run, self->save_path.text, result->name.text, error));
    }
    catalog_add(self->run, self->list, result->name.text);
    return folder_sync(self->run, error);
}

ckptd_code commit_save(const folder *run, catalog *list, const char *epoch_path, const char *name,
                       const folder *save, commit_result *result, ckptd_error *error)
{
    committer self = {run, list, epoch_path, name_in(epoch_path, name), .save = save};
    TRY(manifest_gather(posix_store(save), &self.gathered, error));
    ckptd_code code = commit_gathered(&self, result, error);
    /* A job that opens the run commits what seems abandoned, and this daemon may have been slow. */
    bool found = false;
    ckptd_error ignored;
    if (code == CKPTD_ERR_NOT_FOUND &&
        commit_find(run, list, &self.gathered.meta, &found, result, &ignored) == CKPTD_OK &&
        found) {
        code = folder_sync(run, error);
    }
    manifest_free(&self.gathered);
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

ckptd_code commit_find(const folder *run, catalog *list, const save_meta *meta, bool *found,
                       commit_result *result, ckptd_error *error)
{
    *found = false;
    catalog_forget(list, meta->name);
    TRY(catalog_refresh(run, list, error));
    const catalog_item *item = catalog_find_save(list, meta);
    if (item != NULL) {
        *found = true;
        *result = (commit_result){name_entry(item->name), item->commit, item->root.totals};
        return CKPTD_OK;
    }
    for (size_t i = 0; i < list->count; i++) {
        item = list->items[i];
        if (catalog_failure_may_pass(item->status) &&
            (item->step == meta->step || meta_has_name(meta, item->name))) {
            return error_set(error, item->status, "%s", item->problem);
        }
    }
    return CKPTD_OK;
}

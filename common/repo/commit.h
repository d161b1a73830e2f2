/* Turning a complete save into a checkpoint. */
#ifndef CKPTD_REPO_COMMIT_H
#define CKPTD_REPO_COMMIT_H

#include "common/repo/catalog.h"

typedef struct commit_result {
    entry_name name; /* of its folder */
    uint64_t commit;
    index_totals totals;
} commit_result;

/* Writes the manifest of `save`, the folder called `name` in the epoch at `epoch_path`, and
 * renames it into the run. On success the checkpoint is durable and in `list`, and
 * naming_finish is to follow. A save that is not complete is CKPTD_ERR_DAMAGED, and one whose
 * ranks' parts do not fit together CKPTD_ERR_MISMATCH.
 *
 * The rename goes by path from the run, so it fails once the epoch has been fenced. */
ckptd_code commit_save(const folder *run, catalog *list, const char *epoch_path, const char *name,
                       const folder *save, commit_result *result, ckptd_error *error);

/* Removes what there is of a save. It is first renamed by path from the run, so a fenced daemon
 * cannot take apart a save that recovery is committing, and a crash on the way leaves nothing that
 * looks complete. */
ckptd_code commit_discard(const folder *run, const char *epoch_path, const char *name,
                          ckptd_error *error);

/* Looks for the checkpoint that the save has become. */
ckptd_code commit_find(const folder *run, catalog *list, const save_meta *meta, bool *found,
                       commit_result *result, ckptd_error *error);

#endif

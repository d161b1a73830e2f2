/* Turning a complete save into a checkpoint. */
#ifndef CKPTD_STORE_COMMIT_H
#define CKPTD_STORE_COMMIT_H

#include "proto/store/catalog.h"

typedef struct commit_result {
    catalog_item item;
    index_totals totals;
} commit_result;

/* Writes the manifest of `save`, the folder of `sequence` in the epoch at `epoch_path`, and
 * renames it into the run. On success the checkpoint is durable, and its labels await
 * label_publish. A save that is not complete is CKPTD_ERR_DAMAGED.
 *
 * The rename goes by path from the run, so it fails once the epoch has been fenced. */
ckptd_code commit_save(const folder *run, const char *epoch_path, uint64_t sequence,
                       const folder *save, commit_result *result, ckptd_error *error);

/* Removes what there is of a save. It is first renamed by path from the run, so a fenced daemon
 * cannot take apart a save that recovery is committing, and a crash on the way leaves nothing that
 * looks complete. */
ckptd_code commit_discard(const folder *run, const char *epoch_path, uint64_t sequence,
                          ckptd_error *error);

#endif

/* The files that others have put into a checkpoint's folder, such as a framework's callbacks. */
#ifndef CKPTD_REPO_USER_FILES_H
#define CKPTD_REPO_USER_FILES_H

#include "common/repo/catalog.h"

/* For a save with `joins_folder`, which is committed at `place` and about to take its name. Moves
 * the user's files from the folder that has the name into it, durably. That is a plain folder, or a
 * checkpoint that this save replaces: a member of its lineage that no link keeps.
 *
 * What would replace one of the save's files stays, and so does a checkpoint of torch's DCP. The
 * renames go by way of the epoch at `work_path`, so that a fenced writer moves nothing. */
ckptd_code user_files_take_in(const folder *run, catalog *list, const char *work_path,
                              const save_meta *meta, const char *place, ckptd_error *error);

#endif

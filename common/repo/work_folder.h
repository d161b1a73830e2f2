/* The folder through which a process that is no job of the run changes it: its trash, and the place
 * of its drafts. */
#ifndef CKPTD_REPO_WORK_FOLDER_H
#define CKPTD_REPO_WORK_FOLDER_H

#include "common/format/names.h"
#include "common/fs/folder.h"

/* Opens it, and gives its path from the run, which is two levels deep. It needs no free space in a
 * run that a job has written. */
ckptd_code work_folder_open(const folder *run, folder *opened, short_name *path,
                            ckptd_error *error);

#endif

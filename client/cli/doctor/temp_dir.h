/* The folder in which the checks of a directory write. */
#ifndef CKPTD_CLI_DOCTOR_TEMP_DIR_H
#define CKPTD_CLI_DOCTOR_TEMP_DIR_H

#include "client/cli/doctor/check_runner.h"
#include "common/fs/folder.h"

/* Makes a folder under a fresh name that no run takes for its own. Another process removes it when
 * this one ends, however it ends, and however long the disk takes to answer. */
ckptd_code temp_dir_make(check_context *self, const folder *parent, folder *temp,
                         ckptd_error *error);

#endif

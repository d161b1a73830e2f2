/* What a commit asks of a filesystem, tried one by one. */
#ifndef CKPTD_CLI_DOCTOR_FS_FEATURES_H
#define CKPTD_CLI_DOCTOR_FS_FEATURES_H

#include "client/cli/doctor/check_runner.h"
#include "common/fs/folder.h"

/* False if no file can be written and synced. */
bool fs_features_check(check_context *self, const folder *temp);

#endif

/* The folder in which the checks of a directory write, and those checks. */
#ifndef CKPTD_CLI_DOCTOR_TEMP_DIR_H
#define CKPTD_CLI_DOCTOR_TEMP_DIR_H

#include "client/cli/doctor/check_runner.h"
#include "common/fs/folder.h"

/* Makes a folder under a fresh name that no run takes for its own. Another process removes it when
 * this one ends, however it ends, and however long the disk takes to answer. */
ckptd_code temp_dir_make(exam *self, const folder *parent, folder *scratch, ckptd_error *error);

/* Tries what a commit does. False if no file can be written and synced. */
bool abilities_check(exam *self, const folder *scratch);

/* Measures the disk and the encoder, and chooses the codec. */
void speed_check(exam *self, const folder *scratch);

#endif

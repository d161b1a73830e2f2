/* How fast the disk takes a pack, how fast the encoder fills one, and so which codec suits. */
#ifndef CKPTD_CLI_DOCTOR_SPEED_H
#define CKPTD_CLI_DOCTOR_SPEED_H

#include "client/cli/doctor/check_runner.h"
#include "common/fs/folder.h"

void speed_check(check_context *self, const folder *temp);

#endif

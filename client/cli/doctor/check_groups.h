/* doctor's groups of checks. Each is in the file of its name. */
#ifndef CKPTD_CLI_DOCTOR_CHECK_GROUPS_H
#define CKPTD_CLI_DOCTOR_CHECK_GROUPS_H

#include "client/cli/doctor/check_runner.h"

extern const check_group daemon_checks;
extern const check_group directory_checks;
extern const check_group memory_checks;
extern const check_group cuda_checks;

#endif

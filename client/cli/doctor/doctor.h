/* ckptctl doctor. */
#ifndef CKPTD_CLI_DOCTOR_DOCTOR_H
#define CKPTD_CLI_DOCTOR_DOCTOR_H

#include "client/cli/args/command.h"

extern const command command_doctor;

#endif

/* ckptctl top. */
#ifndef CKPTD_CLI_TOP_TOP_H
#define CKPTD_CLI_TOP_TOP_H

#include "client/cli/args/command.h"

extern const command command_top;

#endif

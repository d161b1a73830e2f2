/* The commands that fit in one file, which is named after them. */
#ifndef CKPTD_CLI_COMMANDS_COMMANDS_H
#define CKPTD_CLI_COMMANDS_COMMANDS_H

#include "client/cli/args/command.h"

extern const command command_ls;
extern const command command_show;
extern const command command_verify;
extern const command command_diff;
extern const command command_cp;
extern const command command_rm;
extern const command command_label;
extern const command command_prune;
extern const command command_export;
extern const command command_import;
extern const command command_status;
extern const command command_watch;
extern const command command_metrics;
extern const command command_drain;

#endif

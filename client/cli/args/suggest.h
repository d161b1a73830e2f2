/* "Did you mean": the name that a mistyped word most likely stands for, or NULL. */
#ifndef CKPTD_CLI_ARGS_SUGGEST_H
#define CKPTD_CLI_ARGS_SUGGEST_H

#include "client/cli/args/command.h"

/* `commands` ends with NULL. */
const char *suggest_command(const command *const *commands, const char *word);

/* The result has no dashes. `word` may have them, and "=VALUE". */
const char *suggest_option(const command *chosen, const char *word);

#endif

/* The help, from the tables of commands and options. The manual page and the completion in manual/
 * read it, and rely on its layout. */
#ifndef CKPTD_CLI_ARGS_HELP_H
#define CKPTD_CLI_ARGS_HELP_H

#include <stdio.h>

#include "client/cli/args/command.h"

/* `commands` ends with NULL. */
void help_print(FILE *stream, const command *const *commands);
void help_print_command(const command *chosen);

#endif

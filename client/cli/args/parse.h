/* Reading a command's options and operands. It prints nothing. */
#ifndef CKPTD_CLI_ARGS_PARSE_H
#define CKPTD_CLI_ARGS_PARSE_H

#include "client/cli/args/command.h"
#include "common/util/buffer.h"

typedef enum parse_result { PARSE_RUN, PARSE_HELP, PARSE_USAGE_ERROR } parse_result;

/* Printed as "<problem> '<word>'". */
typedef struct usage_error {
    char problem[128];
    buffer word;            /* as it was typed; the caller frees it */
    const char *suggestion; /* the option that was probably meant, or NULL */
} usage_error;

/* argv[0] is the command's name, and argv[argc] is NULL. Options and operands may come in any
 * order. It reorders and trims argv, and `args` points into it. `error` is set for
 * PARSE_USAGE_ERROR. */
parse_result parse_arguments(const command *chosen, int argc, char **argv, arguments *args,
                             usage_error *error);

#endif

/* The options of all commands: one table gives their spelling, their help and their parsing. */
#ifndef CKPTD_CLI_ARGS_OPTIONS_H
#define CKPTD_CLI_ARGS_OPTIONS_H

#include "client/cli/args/command.h"

typedef struct option_spec {
    const char *name;
    unsigned group;          /* the TAKES_ flag of the commands that have it */
    const char *placeholder; /* NULL if it takes no value */
    const char *meaning;
    const char *expected; /* what the value must be */
    bool (*set)(arguments *args, const char *value);
    bool is_required;
} option_spec;

#define MAX_OPTIONS 64

/* A name may have a line for each group in which it means something else. */
extern const option_spec option_specs[];
extern const size_t option_count;

#endif

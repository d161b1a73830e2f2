/* What a ckptctl command is. Each has its own file, and a line in the table in main.c. */
#ifndef CKPTD_CLI_COMMAND_H
#define CKPTD_CLI_COMMAND_H

#include <stdbool.h>
#include <stdint.h>

#include "ckptd.h"

typedef enum exit_status { EXIT_FINE = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 } exit_status;

/* What a command takes beside --help. */
enum {
    TAKES_PATH = 1 << 0,
    TAKES_STEP = 1 << 1,
    TAKES_SOCKET = 1 << 2,
    TAKES_JSON = 1 << 3,
    TAKES_PRUNING = 1 << 4
};

typedef struct arguments {
    const char *path;
    const char *socket_path; /* NULL for the default */
    int64_t step;
    bool has_step;
    bool json;
    ckptd_prune_options pruning;
    char best_metric[CKPTD_MAX_KEY_BYTES + 1];
} arguments;

typedef struct command {
    const char *name;
    const char *summary; /* one line */
    const char *details; /* paragraphs, and examples */
    unsigned takes;
    exit_status (*run)(const arguments *given);
} command;

extern const command command_ls;
extern const command command_show;
extern const command command_verify;
extern const command command_prune;
extern const command command_status;

#endif

/* What a ckptctl command is. Each has its own file, and a line in the table in main.c. */
#ifndef CKPTD_CLI_ARGS_COMMAND_H
#define CKPTD_CLI_ARGS_COMMAND_H

#include <stdbool.h>
#include <stdint.h>

#include "client/cli/ui/output.h"

/* The options that a command takes beside --help. */
enum {
    TAKES_STEP = 1 << 0,
    TAKES_SOCKET = 1 << 1,
    TAKES_JSON = 1 << 2,
    TAKES_PRUNING = 1 << 3,
    TAKES_COMPARING = 1 << 4,
    TAKES_EXPORTING = 1 << 5,
    TAKES_IMPORTING = 1 << 6,
    TAKES_STEP_TIMEOUT = 1 << 7,
    TAKES_ALL = 1 << 8,
    TAKES_CHECKING = 1 << 9,
    TAKES_TIMEOUT = 1 << 10,
    TAKES_INTERVAL = 1 << 11,
    TAKES_STOPPING = 1 << 12,
    TAKES_AGE = 1 << 13,
    TAKES_REPAIR = 1 << 14,
    TAKES_REMOVING = 1 << 15,
    TAKES_COPYING = 1 << 16,
    TAKES_LABELLING = 1 << 17
};

#define MAX_OPERANDS 2

typedef struct arguments {
    const char *path;        /* the first operand */
    const char *second_path; /* the second, or NULL */
    char *const *operands;   /* all of them */
    size_t operand_count;
    const char *socket_path; /* NULL for the default */
    const char *key;         /* NULL for the default */
    const char *name;        /* NULL for the default */
    int64_t step;
    bool has_step;
    int64_t second_step;
    bool has_second_step;
    uint64_t rank;
    ckptd_dtype dtype;
    uint64_t max_shard_bytes;
    bool force;
    bool deletes;
    bool json;
    bool all;
    bool check;
    bool stop;
    bool repair;
    uint64_t max_age_ms; /* each duration is 0 if it was not given */
    uint64_t timeout_ms;
    uint64_t interval_ms;
    ckptd_prune_options pruning;
    char best_metric[CKPTD_MAX_KEY_BYTES + 1];
} arguments;

typedef struct operand {
    const char *placeholder; /* NULL if there is no such operand */
    const char *meaning;
} operand;

#define OPERAND_PATH                         \
    {                                        \
        "PATH", "a run or checkpoint folder" \
    }

typedef struct command {
    const char *name;
    const char *summary; /* one line */
    const char *details; /* paragraphs, and examples */
    operand operands[MAX_OPERANDS];
    size_t optional_operands; /* how many of the last may be left out */
    bool repeats_first_operand;
    /* The short options of the tool that it is named after, or NULL: -f is --force and -d is
     * --delete. The others, such as -r, ask for what it does anyway. */
    const char *letters;
    unsigned takes;
    exit_status (*run)(const arguments *args);
} command;

static inline size_t command_operand_count(const command *chosen)
{
    size_t count = 0;
    while (count < MAX_OPERANDS && chosen->operands[count].placeholder != NULL) {
        count++;
    }
    return count;
}

#endif

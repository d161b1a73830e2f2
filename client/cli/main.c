/* ckptctl: the table of commands, and choosing one. */
#include <errno.h>
#include <string.h>

#include "client/cli/args/help.h"
#include "client/cli/args/parse.h"
#include "client/cli/args/suggest.h"
#include "client/cli/commands/commands.h"
#include "client/cli/doctor/doctor.h"
#include "client/cli/top/top.h"
#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"

/* In the order of the help. */
static const command *const commands[] = {&command_ls,
                                          &command_show,
                                          &command_verify,
                                          &command_diff,
                                          &command_cp,
                                          &command_rm,
                                          &command_label,
                                          &command_prune,
                                          &command_export,
                                          &command_import,
                                          &command_doctor,
                                          &command_status,
                                          &command_top,
                                          &command_watch,
                                          &command_metrics,
                                          &command_drain,
                                          NULL};

static void print_problem(const char *problem, const char *word)
{
    fprintf(stderr, "ckptctl: %s '", problem);
    escape_print(stderr, word);
    fputs("'\n", stderr);
}

static exit_status run_command(const command *chosen, int argc, char **argv)
{
    arguments args;
    usage_error error;
    const parse_result result = parse_arguments(chosen, argc, argv, &args, &error);
    if (result == PARSE_RUN) {
        return chosen->run(&args);
    }
    if (result == PARSE_HELP) {
        help_print_command(chosen);
        return EXIT_OK;
    }
    print_problem(error.problem, alloc_text(&error.word));
    buffer_free(&error.word);
    if (error.suggestion != NULL) {
        fprintf(stderr, "Did you mean '--%s'?\n", error.suggestion);
    }
    fprintf(stderr, "Try 'ckptctl %s --help'.\n", chosen->name);
    return EXIT_USAGE;
}

static const command *find_command(const char *name)
{
    for (size_t i = 0; commands[i] != NULL; i++) {
        if (strcmp(name, commands[i]->name) == 0) {
            return commands[i];
        }
    }
    return NULL;
}

static exit_status refuse_command(const char *word)
{
    print_problem(word[0] == '-' ? "a command must come before" : "unknown command", word);
    const char *suggestion = suggest_command(commands, word);
    if (suggestion != NULL) {
        fprintf(stderr, "Did you mean '%s'?\n", suggestion);
    }
    fputs("Try 'ckptctl --help'.\n", stderr);
    return EXIT_USAGE;
}

static exit_status dispatch(int argc, char **argv)
{
    if (argc < 2) {
        help_print(stderr, commands);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("ckptctl %s\n", ckptd_version());
        return EXIT_OK;
    }
    const bool wants_help = strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 ||
                            strcmp(argv[1], "help") == 0;
    if (wants_help && argc == 2) {
        help_print(stdout, commands);
        return EXIT_OK;
    }
    const char *word = argv[wants_help ? 2 : 1];
    const command *chosen = find_command(word);
    if (chosen == NULL) {
        return refuse_command(word);
    }
    if (wants_help) {
        help_print_command(chosen);
        return EXIT_OK;
    }
    return run_command(chosen, argc - 1, argv + 1);
}

int main(int argc, char **argv)
{
    alloc_init();
    const exit_status status = dispatch(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "ckptctl: writing the output: %s\n", strerror(errno));
        return EXIT_FAILED;
    }
    return (int)status;
}

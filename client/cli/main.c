/* ckptctl: the table of commands, their arguments and their help. */
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <string.h>

#include "ckptd.h"
#include "client/cli/command.h"
#include "client/cli/options.h"
#include "client/cli/output.h"
#include "proto/base/size.h"

static const command *const commands[] = {&command_ls, &command_show, &command_verify,
                                          &command_prune, &command_status};

/* What getopt_long returns for the first of option_specs. No letter is as high. */
enum { FIRST_OPTION = 256 };

static void print_help(FILE *stream)
{
    fputs("Usage: ckptctl COMMAND [PATH] [OPTION...]\n\n"
          "Inspects and prunes checkpoints, and asks the ckptd daemon.\n\nCommands:\n",
          stream);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        fprintf(stream, "  %-8s %s\n", commands[i]->name, commands[i]->summary);
    }
    fputs("\nExamples:\n"
          "  ckptctl ls runs/gpt2\n"
          "  ckptctl show runs/gpt2 --step 1000\n"
          "  ckptctl status --json\n\n"
          "'ckptctl COMMAND --help' says more, and 'ckptctl --version' names the release.\n"
          "Exit status: 0 fine, 1 found damage or failed, 2 wrong usage.\n",
          stream);
}

static void print_command_help(const command *chosen)
{
    printf("Usage: ckptctl %s%s [OPTION...]\n\n%s.\n\nOptions:\n", chosen->name,
           chosen->takes & TAKES_PATH ? " PATH" : "", chosen->summary);
    for (size_t i = 0; i < OPTION_COUNT; i++) {
        const option_spec *spec = &option_specs[i];
        char spelling[64];
        const int length = snprintf(spelling, sizeof spelling, "--%s %s", spec->name,
                                    spec->placeholder != NULL ? spec->placeholder : "");
        if (chosen->takes & spec->group) {
            printf("  %-15s%s %s\n", spelling, length > 15 ? "\n                 " : "",
                   spec->meaning);
        }
    }
    printf("\n%s", chosen->details);
}

static exit_status usage_error(const command *chosen, const char *problem, const char *word)
{
    fprintf(stderr, "ckptctl: %s '", problem);
    output_text(stderr, word);
    fprintf(stderr, "'\nTry 'ckptctl %s%s--help'.\n", chosen ? chosen->name : "",
            chosen ? " " : "");
    return EXIT_USAGE;
}

static exit_status take_option(const command *chosen, const option_spec *spec, arguments *given)
{
    if (!(chosen->takes & spec->group)) {
        return usage_error(chosen, "this command has no option", spec->name);
    }
    if (spec->set(given, optarg)) {
        return EXIT_FINE;
    }
    char problem[128];
    snprintf(problem, sizeof problem, "--%s takes %s, not", spec->name, spec->expected);
    return usage_error(chosen, problem, optarg);
}

/* argv[0] is the command's name. Options and the path may come in any order. */
static exit_status run_command(const command *chosen, int argc, char **argv)
{
    struct option options[OPTION_COUNT + 2] = {{"help", no_argument, NULL, 'h'}};
    for (int i = 0; i < OPTION_COUNT; i++) {
        options[i + 1] =
            (struct option){option_specs[i].name,
                            option_specs[i].placeholder != NULL ? required_argument : no_argument,
                            NULL, FIRST_OPTION + i};
    }
    arguments given = {.pruning = CKPTD_PRUNE_OPTIONS_INIT};
    for (int found; (found = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        if (found == 'h') {
            print_command_help(chosen);
            return EXIT_FINE;
        }
        if (found == ':') {
            return usage_error(chosen, "a value must follow", argv[optind - 1]);
        }
        if (found == '?') {
            const char letter[] = {'-', (char)optopt, '\0'};
            const bool is_letter = optopt > ' ' && optopt < FIRST_OPTION;
            return usage_error(chosen, "unknown option", is_letter ? letter : argv[optind - 1]);
        }
        if (take_option(chosen, &option_specs[found - FIRST_OPTION], &given) != EXIT_FINE) {
            return EXIT_USAGE;
        }
    }
    if (chosen->takes & TAKES_PATH) {
        if (optind == argc) {
            return usage_error(chosen, "a run or checkpoint folder must follow", chosen->name);
        }
        given.path = argv[optind++];
    }
    if (optind < argc) {
        return usage_error(chosen, "unexpected argument", argv[optind]);
    }
    return chosen->run(&given);
}

static exit_status dispatch(int argc, char **argv)
{
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    const char *word = argv[1];
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        print_help(stdout);
        return EXIT_FINE;
    }
    if (strcmp(word, "--version") == 0) {
        printf("ckptctl %s\n", ckptd_version());
        return EXIT_FINE;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(word, commands[i]->name) == 0) {
            return run_command(commands[i], argc - 1, argv + 1);
        }
    }
    return usage_error(NULL, "unknown command", word);
}

int main(int argc, char **argv)
{
    output_init();
    const exit_status status = dispatch(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "ckptctl: writing the output: %s\n", strerror(errno));
        return EXIT_FAILED;
    }
    return (int)status;
}

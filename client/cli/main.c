/* ckptctl: the table of commands, their arguments and their help. */
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <string.h>

#include "ckptd.h"
#include "client/cli/command.h"
#include "client/cli/output.h"
#include "proto/base/size.h"
#include "proto/base/text.h"

static const command *const commands[] = {&command_ls, &command_show, &command_verify,
                                          &command_status};

static const struct {
    unsigned flag;
    const char *spelling;
    const char *meaning;
} option_help[] = {
    {TAKES_STEP, "--step N", "only step N; a step saved twice means its later commit"},
    {TAKES_SOCKET, "--socket PATH", "default: $CKPTD_SOCKET, else the service's, else this user's"},
    {TAKES_JSON, "--json", "print one JSON object"},
};

static void print_help(FILE *stream)
{
    fputs("Usage: ckptctl COMMAND [PATH] [OPTION...]\n\n"
          "Inspects checkpoints and the ckptd daemon.\n\nCommands:\n",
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
    for (size_t i = 0; i < COUNT_OF(option_help); i++) {
        if (chosen->takes & option_help[i].flag) {
            printf("  %-14s %s\n", option_help[i].spelling, option_help[i].meaning);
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

static bool parse_step(const char *text, arguments *given)
{
    uint64_t step = 0;
    const char *rest = text_parse_count(text, &step);
    given->step = (int64_t)step;
    given->has_step = true;
    return rest != NULL && *rest == '\0';
}

/* argv[0] is the command's name. Options and the path may come in any order. */
static exit_status run_command(const command *chosen, int argc, char **argv)
{
    static const struct option options[] = {
        {"step", required_argument, NULL, TAKES_STEP},
        {"socket", required_argument, NULL, TAKES_SOCKET},
        {"json", no_argument, NULL, TAKES_JSON},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    arguments given = {0};
    for (int found, index = 0; (found = getopt_long(argc, argv, ":h", options, &index)) != -1;) {
        if (found == 'h') {
            print_command_help(chosen);
            return EXIT_FINE;
        }
        if (found == ':') {
            return usage_error(chosen, "a value must follow", argv[optind - 1]);
        }
        if (found == '?') {
            const char letter[] = {'-', (char)optopt, '\0'};
            return usage_error(chosen, "unknown option", optopt > ' ' ? letter : argv[optind - 1]);
        }
        if (!(chosen->takes & (unsigned)found)) {
            return usage_error(chosen, "this command has no option", options[index].name);
        }
        if (found == TAKES_STEP && !parse_step(optarg, &given)) {
            return usage_error(chosen, "--step takes a number of up to 15 digits, not", optarg);
        }
        given.socket_path = found == TAKES_SOCKET ? optarg : given.socket_path;
        given.json |= found == TAKES_JSON;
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

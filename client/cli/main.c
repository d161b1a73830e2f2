/* ckptctl: the table of commands, their arguments and their help. */
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <string.h>

#include "ckptd.h"
#include "client/cli/command.h"
#include "client/cli/help.h"
#include "client/cli/options.h"
#include "client/cli/ui/output.h"
#include "common/util/size.h"
#include "common/util/text.h"

const command *const commands[] = {
    &command_ls,     &command_show,    &command_verify, &command_diff,   &command_prune,
    &command_export, &command_import,  &command_doctor, &command_status, &command_top,
    &command_watch,  &command_metrics, &command_drain};
const size_t command_count = COUNT_OF(commands);

/* What getopt_long returns for the first of option_specs. No letter is as high. */
enum { FIRST_OPTION = 256 };

/* `meant` is what `word` may be a slip for, or NULL. */
static exit_status misspelt(const command *chosen, const char *problem, const char *word,
                            const char *meant)
{
    fprintf(stderr, "ckptctl: %s '", problem);
    output_text(stderr, word);
    fputs("'\n", stderr);
    if (meant != NULL) {
        fprintf(stderr, "Did you mean '%s%s'?\n", chosen ? "--" : "", meant);
    }
    fprintf(stderr, "Try 'ckptctl %s%s--help'.\n", chosen ? chosen->name : "", chosen ? " " : "");
    return EXIT_USAGE;
}

static exit_status usage_error(const command *chosen, const char *problem, const char *word)
{
    return misspelt(chosen, problem, word, NULL);
}

static exit_status take_option(const command *chosen, const option_spec *spec, arguments *given)
{
    const char *value = optarg != NULL ? text_trim(optarg) : NULL;
    if (spec->set(given, value)) {
        return EXIT_FINE;
    }
    char problem[128];
    snprintf(problem, sizeof problem, "--%s takes %s, not", spec->name, spec->expected);
    return usage_error(chosen, problem, value);
}

/* Only the command's own, so that another command's can never change what a short form means. */
static void list_options(const command *chosen, struct option *options)
{
    *options++ = (struct option){"help", no_argument, NULL, 'h'};
    for (size_t i = 0; i < option_count; i++) {
        const option_spec *spec = &option_specs[i];
        if (chosen->takes & spec->group) {
            *options++ = (struct option){
                spec->name, spec->placeholder != NULL ? required_argument : no_argument, NULL,
                FIRST_OPTION + (int)i};
        }
    }
    *options = (struct option){0};
}

/* `words` ends with NULL. */
static exit_status take_operands(const command *chosen, char **words, arguments *given)
{
    const char **places[MAX_OPERANDS] = {&given->path, &given->second_path};
    for (size_t i = 0; i < MAX_OPERANDS && chosen->operands[i].placeholder != NULL; i++) {
        if (*words == NULL) {
            char problem[128];
            snprintf(problem, sizeof problem, "%s must follow", chosen->operands[i].meaning);
            return usage_error(chosen, problem, i == 0 ? chosen->name : words[-1]);
        }
        *places[i] = *words++;
    }
    return *words == NULL ? EXIT_FINE : usage_error(chosen, "unexpected argument", *words);
}

static exit_status check_required(const command *chosen, const bool *seen)
{
    for (size_t i = 0; i < option_count; i++) {
        const option_spec *spec = &option_specs[i];
        if ((chosen->takes & spec->group) && spec->is_required && !seen[i]) {
            char spelling[64];
            snprintf(spelling, sizeof spelling, "--%s %s", spec->name, spec->placeholder);
            return usage_error(chosen, "this command needs", spelling);
        }
    }
    return EXIT_FINE;
}

/* argv[0] is the command's name. Options and operands may come in any order. */
static exit_status run_command(const command *chosen, int argc, char **argv)
{
    struct option options[MAX_OPTIONS + 2];
    list_options(chosen, options);
    bool seen[MAX_OPTIONS] = {false};
    arguments given = {.pruning = CKPTD_PRUNE_OPTIONS_INIT};
    for (int found; (found = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        if (found == 'h') {
            help_print_command(chosen);
            return EXIT_FINE;
        }
        if (found == ':') {
            return usage_error(chosen, "a value must follow", argv[optind - 1]);
        }
        if (found == '?') {
            const char letter[] = {'-', (char)optopt, '\0'};
            const bool is_letter = optopt > ' ' && optopt < FIRST_OPTION;
            const char *word = is_letter ? letter : argv[optind - 1];
            return misspelt(chosen, "this command has no option", word,
                            help_guess_option(chosen, word));
        }
        seen[found - FIRST_OPTION] = true;
        if (take_option(chosen, &option_specs[found - FIRST_OPTION], &given) != EXIT_FINE) {
            return EXIT_USAGE;
        }
    }
    if (take_operands(chosen, argv + optind, &given) != EXIT_FINE ||
        check_required(chosen, seen) != EXIT_FINE) {
        return EXIT_USAGE;
    }
    return chosen->run(&given);
}

static const command *find_command(const char *name)
{
    for (size_t i = 0; i < command_count; i++) {
        if (strcmp(name, commands[i]->name) == 0) {
            return commands[i];
        }
    }
    return NULL;
}

static exit_status dispatch(int argc, char **argv)
{
    if (argc < 2) {
        help_print(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("ckptctl %s\n", ckptd_version());
        return EXIT_FINE;
    }
    const bool wants_help = strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 ||
                            strcmp(argv[1], "help") == 0;
    if (wants_help && argc == 2) {
        help_print(stdout);
        return EXIT_FINE;
    }
    const char *word = argv[wants_help ? 2 : 1];
    const command *chosen = find_command(word);
    if (chosen == NULL) {
        return misspelt(NULL, word[0] == '-' ? "a command must come before" : "unknown command",
                        word, help_guess_command(word));
    }
    if (wants_help) {
        help_print_command(chosen);
        return EXIT_FINE;
    }
    return run_command(chosen, argc - 1, argv + 1);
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

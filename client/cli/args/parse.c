#include "client/cli/args/parse.h"

#include <assert.h>
#include <getopt.h>
#include <stdarg.h>

#include "client/cli/args/options.h"
#include "client/cli/args/suggest.h"
#include "common/util/text.h"

/* What getopt_long returns for the first of option_specs. No letter is as high. */
enum { FIRST_OPTION = 256 };

PRINTF_LIKE(3)
static parse_result refuse(usage_error *error, const char *word, const char *format, ...)
{
    *error = (usage_error){0};
    buffer_append_text(&error->word, word);
    va_list values;
    va_start(values, format);
    vsnprintf(error->problem, sizeof error->problem, format, values);
    va_end(values);
    return PARSE_USAGE_ERROR;
}

/* Only the command's own, so that another command's can never change what a short form means. */
static void list_options(const command *chosen, struct option *options)
{
    *options++ = (struct option){"help", no_argument, NULL, 'h'};
    for (size_t i = 0; i < option_count; i++) {
        const option_spec *spec = &option_specs[i];
        if (chosen->takes & spec->group) {
            const int has_value = spec->placeholder != NULL ? required_argument : no_argument;
            *options++ = (struct option){spec->name, has_value, NULL, FIRST_OPTION + (int)i};
        }
    }
    *options = (struct option){0};
}

static parse_result parse_options(const command *chosen, int argc, char **argv, arguments *args,
                                  bool seen[MAX_OPTIONS], usage_error *error)
{
    struct option options[MAX_OPTIONS + 2];
    list_options(chosen, options);
    char letters[16];
    snprintf(letters, sizeof letters, ":h%s", chosen->letters != NULL ? chosen->letters : "");
    optind = 0; /* getopt starts afresh */
    for (int found; (found = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        if (found == 'h') {
            return PARSE_HELP;
        }
        if (found == ':') {
            return refuse(error, argv[optind - 1], "a value must follow");
        }
        if (found == '?') {
            const char letter[] = {'-', (char)optopt, '\0'};
            const bool is_letter = optopt > ' ' && optopt < FIRST_OPTION;
            const char *word = is_letter ? letter : argv[optind - 1];
            refuse(error, word, "this command has no option");
            error->suggestion = suggest_option(chosen, word);
            return PARSE_USAGE_ERROR;
        }
        if (found < FIRST_OPTION) {
            args->force |= found == 'f';
            args->deletes |= found == 'd';
            continue;
        }
        const size_t index = (size_t)(found - FIRST_OPTION);
        assert(index < option_count);
        const option_spec *spec = &option_specs[index];
        const char *value = optarg != NULL ? text_trim(optarg) : "";
        seen[index] = true;
        if (!spec->set(args, value)) {
            return refuse(error, value, "--%s takes %s, not", spec->name, spec->expected);
        }
    }
    return PARSE_RUN;
}

parse_result parse_arguments(const command *chosen, int argc, char **argv, arguments *args,
                             usage_error *error)
{
    *args = (arguments){.pruning = CKPTD_PRUNE_OPTIONS_INIT};
    bool seen[MAX_OPTIONS] = {false};
    const parse_result result = parse_options(chosen, argc, argv, args, seen, error);
    if (result != PARSE_RUN) {
        return result;
    }

    const char **operands[MAX_OPERANDS] = {&args->path, &args->second_path};
    const char *previous = chosen->name;
    char **words = argv + optind;
    args->operands = words;
    args->operand_count = (size_t)(argc - optind);
    const size_t count = command_operand_count(chosen);
    for (size_t i = 0; i < count; i++) {
        if (*words == NULL && i >= count - chosen->optional_operands) {
            break;
        }
        if (*words == NULL) {
            return refuse(error, previous, "%s must follow", chosen->operands[i].meaning);
        }
        previous = *operands[i] = *words++;
    }
    if (*words != NULL && !chosen->repeats_first_operand) {
        return refuse(error, *words, "unexpected argument");
    }

    for (size_t i = 0; i < option_count; i++) {
        const option_spec *spec = &option_specs[i];
        if ((chosen->takes & spec->group) && spec->is_required && !seen[i]) {
            char spelling[64];
            snprintf(spelling, sizeof spelling, "--%s %s", spec->name, spec->placeholder);
            return refuse(error, spelling, "this command needs");
        }
    }
    return PARSE_RUN;
}

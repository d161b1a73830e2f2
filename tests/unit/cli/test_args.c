/* Options, operands and suggestions. */
#include <criterion/criterion.h>
#include <string.h>

#include "client/cli/args/parse.h"
#include "client/cli/args/suggest.h"
#include "client/cli/commands/commands.h"
#include "common/util/size.h"

static arguments args;
static usage_error error;

/* `line` has one blank between its words. */
static parse_result parse(const command *chosen, const char *line)
{
    static char words[256];
    static char *argv[16];
    snprintf(words, sizeof words, "%s %s", chosen->name, line);
    int argc = 0;
    char *rest = NULL;
    for (char *word = strtok_r(words, " ", &rest); word != NULL;
         word = strtok_r(NULL, " ", &rest)) {
        argv[argc++] = word;
    }
    argv[argc] = NULL;
    return parse_arguments(chosen, argc, argv, &args, &error);
}

Test(args, options_and_operands_come_in_any_order)
{
    cr_assert_eq(parse(&command_diff, "--json a --step-b=7 b"), PARSE_RUN);
    cr_assert_str_eq(args.path, "a");
    cr_assert_str_eq(args.second_path, "b");
    cr_assert(args.json && !args.has_step && args.has_second_step);
    cr_assert_eq(args.second_step, 7);
}

Test(args, help_needs_no_operand)
{
    cr_assert_eq(parse(&command_ls, "-h"), PARSE_HELP);
    cr_assert_eq(parse(&command_import, "--help"), PARSE_HELP);
}

Test(args, the_name_of_a_metric_may_hold_colons)
{
    cr_assert_eq(parse(&command_prune, "run --keep-best val:acc:max:3"), PARSE_RUN);
    cr_assert_str_eq(args.pruning.best_metric, "val:acc");
    cr_assert_eq(args.pruning.best_mode, CKPTD_MAX);
    cr_assert_eq(args.pruning.keep_best, 3);

    cr_assert_eq(parse(&command_prune, "run --keep-best loss:min"), PARSE_RUN);
    cr_assert_eq(args.pruning.best_mode, CKPTD_MIN);
    cr_assert_eq(args.pruning.keep_best, 1);
}

Test(args, a_refusal_names_the_word)
{
    static const struct {
        const command *chosen;
        const char *line;
        const char *problem;
        const char *word;
    } cases[] = {
        {&command_ls, "", "must follow", "ls"},
        {&command_diff, "a", "must follow", "a"},
        {&command_ls, "a b", "unexpected argument", "b"},
        {&command_ls, "a --step", "a value must follow", "--step"},
        {&command_ls, "a --step -1", "--step takes", "-1"},
        {&command_ls, "a -x", "has no option", "-x"},
        {&command_ls, "a --all", "has no option", "--all"},
        {&command_prune, "a --keep-last 0", "--keep-last takes", "0"},
        {&command_prune, "a --keep-best loss", "--keep-best takes", "loss"},
        {&command_status, "--timeout 0s", "--timeout takes", "0s"},
        {&command_export, "a b --key \xff", "--key takes", "\xff"},
        {&command_import, "a b", "this command needs", "--step N"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_assert_eq(parse(cases[i].chosen, cases[i].line), PARSE_USAGE_ERROR, "%s", cases[i].line);
        cr_expect_not_null(strstr(error.problem, cases[i].problem), "%s", error.problem);
        cr_expect_str_eq(error.word.data, cases[i].word);
        buffer_free(&error.word);
    }
}

Test(args, only_a_near_miss_gets_a_suggestion)
{
    const command *const commands[] = {&command_ls, &command_status, &command_verify, NULL};
    cr_expect_str_eq(suggest_command(commands, "stauts"), "status");
    cr_expect_str_eq(suggest_command(commands, "ver"), "verify");
    cr_expect_str_eq(suggest_command(commands, "list"), "ls");
    cr_expect_null(suggest_command(commands, "upload"));
    cr_expect_null(suggest_command(commands, "a-word-that-is-longer-than-any-that-is-compared"));
    cr_expect_str_eq(suggest_option(&command_prune, "--keep-lats=3"), "keep-last");
    cr_expect_null(suggest_option(&command_ls, "--keep-lats"));
}

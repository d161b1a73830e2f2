#include "client/cli/help.h"

#include <ctype.h>
#include <string.h>

#include "client/cli/options.h"
#include "common/util/size.h"

enum { SPELLING_COLUMNS = 16, MAX_WORD_BYTES = 32 };

void help_print(FILE *stream)
{
    fputs("Usage: ckptctl COMMAND [PATH...] [OPTION...]\n\n"
          "Inspects, prunes and converts checkpoints, and watches the ckptd daemon.\n\nCommands:\n",
          stream);
    for (size_t i = 0; i < command_count; i++) {
        fprintf(stream, "  %-8s %s\n", commands[i]->name, commands[i]->summary);
    }
    fputs("\nExamples:\n"
          "  ckptctl doctor runs/gpt2\n"
          "  ckptctl ls runs/gpt2\n"
          "  ckptctl show runs/gpt2 --step 1000\n"
          "  ckptctl export runs/gpt2 gpt2-final\n"
          "  ckptctl status --json\n\n"
          "'ckptctl COMMAND --help' says more, and 'ckptctl --version' names the release.\n"
          "Exit status: 0 fine, 1 failed or found a fault or a difference, 2 wrong usage.\n",
          stream);
}

static void print_option(const option_spec *spec)
{
    const int length = printf("  --%s%s%s", spec->name, spec->placeholder != NULL ? " " : "",
                              spec->placeholder != NULL ? spec->placeholder : "");
    const int margin = SPELLING_COLUMNS + 2;
    const bool fits = length + 2 <= margin;
    printf("%s%*s%s%s\n", fits ? "" : "\n", fits ? margin - length : margin, "", spec->meaning,
           spec->is_required ? " (required)" : "");
}

void help_print_command(const command *chosen)
{
    printf("Usage: ckptctl %s", chosen->name);
    for (size_t i = 0; i < MAX_OPERANDS && chosen->operands[i].placeholder != NULL; i++) {
        printf(" %s", chosen->operands[i].placeholder);
    }
    printf(" [OPTION...]\n\n%s.\n\nOptions:\n", chosen->summary);
    for (size_t i = 0; i < option_count; i++) {
        if (chosen->takes & option_specs[i].group) {
            print_option(&option_specs[i]);
        }
    }
    printf("\n%s", chosen->details);
}

/* How many letters must be added, dropped, changed or swapped. Neither is over MAX_WORD_BYTES. */
static size_t slips_between(const char *typed, size_t length, const char *name)
{
    uint64_t cost[MAX_WORD_BYTES + 1][MAX_WORD_BYTES + 1];
    const size_t name_length = strnlen(name, MAX_WORD_BYTES);
    for (size_t i = 0; i <= length; i++) {
        for (size_t j = 0; j <= name_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            const bool differs = tolower((unsigned char)typed[i - 1]) != name[j - 1];
            cost[i][j] = size_min(size_min(cost[i - 1][j], cost[i][j - 1]) + 1,
                                  cost[i - 1][j - 1] + differs);
            if (i > 1 && j > 1 && typed[i - 1] == name[j - 2] && typed[i - 2] == name[j - 1]) {
                cost[i][j] = size_min(cost[i][j], cost[i - 2][j - 2] + 1);
            }
        }
    }
    return cost[length][name_length];
}

typedef struct guess {
    const char *name;
    size_t slips;
} guess;

static void consider(guess *best, const char *word, const char *name)
{
    word += strspn(word, "-");
    const size_t length = size_min(strcspn(word, "="), MAX_WORD_BYTES);
    const size_t slips =
        length >= 3 && strncmp(word, name, length) == 0 ? 1 : slips_between(word, length, name);
    if (length > 1 && slips <= (length > 4 ? 2U : 1U) &&
        (best->name == NULL || slips < best->slips)) {
        *best = (guess){name, slips};
    }
}

const char *help_guess_command(const char *word)
{
    static const char *const synonyms[][2] = {
        {"list", "ls"},      {"info", "show"}, {"inspect", "show"}, {"check", "verify"},
        {"compare", "diff"}, {"gc", "prune"},  {"clean", "prune"},  {"version", "--version"}};
    for (size_t i = 0; i < COUNT_OF(synonyms); i++) {
        if (strcmp(word, synonyms[i][0]) == 0) {
            return synonyms[i][1];
        }
    }
    guess best = {0};
    for (size_t i = 0; i < command_count; i++) {
        consider(&best, word, commands[i]->name);
    }
    return best.name;
}

const char *help_guess_option(const command *chosen, const char *word)
{
    guess best = {0};
    for (size_t i = 0; i < option_count; i++) {
        if (chosen->takes & option_specs[i].group) {
            consider(&best, word, option_specs[i].name);
        }
    }
    return best.name;
}

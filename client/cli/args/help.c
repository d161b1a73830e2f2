#include "client/cli/args/help.h"

#include "client/cli/args/options.h"

enum { SPELLING_COLUMNS = 16 };

void help_print(FILE *stream, const command *const *commands)
{
    fputs(
        "Usage: ckptctl COMMAND [PATH...] [OPTION...]\n\n"
        "Inspects, manages and converts checkpoints, and watches the ckptd daemon.\n\nCommands:\n",
        stream);
    for (size_t i = 0; commands[i] != NULL; i++) {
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
    int length = printf("  --%s", spec->name);
    if (spec->placeholder != NULL) {
        length += printf(" %s", spec->placeholder);
    }
    const int margin = SPELLING_COLUMNS + 2;
    if (length + 2 > margin) {
        putchar('\n');
        length = 0;
    }
    printf("%*s%s%s\n", margin - length, "", spec->meaning, spec->is_required ? " (required)" : "");
}

void help_print_command(const command *chosen)
{
    printf("Usage: ckptctl %s", chosen->name);
    const size_t count = command_operand_count(chosen);
    for (size_t i = 0; i < count; i++) {
        printf(i < count - chosen->optional_operands ? " %s%s" : " [%s%s]",
               chosen->operands[i].placeholder,
               i == 0 && chosen->repeats_first_operand ? "..." : "");
    }
    printf(" [OPTION...]\n\n%s.\n\nOptions:\n", chosen->summary);
    for (size_t i = 0; i < option_count; i++) {
        if (chosen->takes & option_specs[i].group) {
            print_option(&option_specs[i]);
        }
    }
    printf("\n%s", chosen->details);
}

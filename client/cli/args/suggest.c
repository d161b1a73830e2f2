#include "client/cli/args/suggest.h"

#include <ctype.h>
#include <string.h>

#include "client/cli/args/options.h"
#include "common/util/size.h"

enum { MAX_WORD_BYTES = 32 };

/* How many letters must be added, dropped, changed or swapped. Neither is over MAX_WORD_BYTES. */
static size_t edit_distance(const char *typed, size_t length, const char *name)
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

typedef struct suggestion {
    const char *name;
    size_t distance;
} suggestion;

/* The start of a name counts as one edit. A short word may be off by one, and a long one by two. */
static void consider(suggestion *best, const char *word, const char *name)
{
    word += strspn(word, "-");
    const size_t length = size_min(strcspn(word, "="), MAX_WORD_BYTES);
    const bool is_prefix = length >= 3 && strncmp(word, name, length) == 0;
    const size_t distance = is_prefix ? 1 : edit_distance(word, length, name);
    const size_t allowed = length > 4 ? 2 : 1;
    if (length > 1 && distance <= allowed && (best->name == NULL || distance < best->distance)) {
        *best = (suggestion){name, distance};
    }
}

const char *suggest_command(const command *const *commands, const char *word)
{
    static const char *const synonyms[][2] = {
        {"list", "ls"},      {"info", "show"}, {"inspect", "show"}, {"check", "verify"},
        {"compare", "diff"}, {"gc", "prune"},  {"clean", "prune"},  {"version", "--version"}};
    for (size_t i = 0; i < COUNT_OF(synonyms); i++) {
        if (strcmp(word, synonyms[i][0]) == 0) {
            return synonyms[i][1];
        }
    }
    suggestion best = {0};
    for (size_t i = 0; commands[i] != NULL; i++) {
        consider(&best, word, commands[i]->name);
    }
    return best.name;
}

const char *suggest_option(const command *chosen, const char *word)
{
    suggestion best = {0};
    for (size_t i = 0; i < option_count; i++) {
        if (chosen->takes & option_specs[i].group) {
            consider(&best, word, option_specs[i].name);
        }
    }
    return best.name;
}

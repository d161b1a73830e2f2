#include "client/lib/export/wrappers.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/hooks.h"

#define COMPILED "_orig_mod."
#define PARALLEL "module."

typedef struct sorted_names {
    const char **items;
    size_t count;
} sorted_names;

static int compare_names(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* How many names come before those that start with the prefix; with `or_with`, those count too. */
static size_t count_before(const sorted_names *names, const char *prefix, size_t length,
                           bool or_with)
{
    size_t low = 0;
    for (size_t high = names->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        const int order = strncmp(names->items[middle], prefix, length);
        if (order < 0 || (order == 0 && or_with)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static size_t count_starting(const sorted_names *names, const char *prefix, size_t length)
{
    return count_before(names, prefix, length, true) - count_before(names, prefix, length, false);
}

/* Whether the level of `name` at `start` is `word`, and the only child of its parent. */
static bool is_wrapper(const sorted_names *names, const char *name, size_t start, const char *word)
{
    return strncmp(name + start, word, strlen(word)) == 0 &&
           count_starting(names, name, start) == count_starting(names, name, start + strlen(word));
}

/* Returns whether it took out a "module" below the top, which may have been a layer's own name. */
static bool strip(const sorted_names *names, const char *name, char *stripped)
{
    bool is_doubtful = false;
    char *end = stripped;
    for (size_t start = 0; name[start] != '\0';) {
        size_t length = strcspn(name + start, ".");
        length += name[start + length] == '.';
        if (is_wrapper(names, name, start, PARALLEL)) {
            is_doubtful |= end != stripped;
        } else if (!is_wrapper(names, name, start, COMPILED)) {
            end = mempcpy(end, name + start, length);
        }
        start += length;
    }
    *end = '\0';
    return is_doubtful;
}

ckptd_code wrappers_strip(weights *gathered, const ckptd_hooks *hooks, ckptd_error *error)
{
    const size_t count = gathered->list.count;
    const sorted_names names = {arena_alloc(&gathered->names, (count + 1) * sizeof(char *)), count};
    if (names.items == NULL) {
        return error_no_memory(error);
    }
    for (size_t i = 0; i < count; i++) {
        names.items[i] = gathered->list.items[i].name;
    }
    qsort(names.items, count, sizeof *names.items, compare_names);
    bool has_warned = false;
    for (size_t i = 0; i < count; i++) {
        weight *item = &gathered->list.items[i];
        char *stripped = arena_strdup(&gathered->names, item->name);
        if (stripped == NULL) {
            return error_no_memory(error);
        }
        if (strip(&names, item->name, stripped) && !has_warned) {
            hooks_warn(
                hooks,
                "'%.500s' is exported as '%.500s', since 'module' looks like a DataParallel "
                "wrapper; if it is a layer's own name, save the model and not its state dict",
                item->name, stripped);
            has_warned = true;
        }
        item->name = stripped;
    }
    return CKPTD_OK;
}

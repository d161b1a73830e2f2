/* ckptctl rm */
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/checkpoint/select.h"
#include "client/cli/commands/commands.h"
#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/progress.h"
#include "client/cli/ui/signals.h"

typedef struct remover {
    const arguments *args;
    cJSON *removed;
    ckptd_error failure; /* the last */
} remover;

static void print_removed(const ckptd_info *info, bool dry_run)
{
    fputs(dry_run ? "would remove " : "removed ", stdout);
    escape_print(stdout, info->path);
    for (size_t i = 0; i < info->label_count; i++) {
        if (i == 0) {
            printf(", with its label%s", output_plural(info->label_count));
        }
        fputs(i == 0 ? " " : ", ", stdout);
        escape_print(stdout, info->labels[i]);
    }
    putchar('\n');
}

static void remove_in(remover *self, const char *path, char *const *names, size_t count)
{
    const arguments *args = self->args;
    ckptd_delete_options options = CKPTD_DELETE_OPTIONS_INIT;
    options.hooks = (ckptd_hooks){output_warning, signals_interrupted, progress_hook, NULL};
    options.names = (const char *const *)names;
    options.name_count = count;
    options.step = args->step;
    options.has_step = args->has_step;
    options.force = args->force;
    options.dry_run = args->pruning.dry_run;
    ckptd_listing *removed = NULL;
    ckptd_error error;
    progress_begin(0, "verifying what stays");
    const ckptd_code code = ckptd_delete(path, &options, &removed, &error);
    progress_end();
    for (size_t i = 0; i < ckptd_listing_count(removed); i++) {
        const ckptd_info *info = ckptd_listing_get(removed, i);
        if (args->json) {
            cJSON_AddItemToArray(self->removed, checkpoint_json(info, info->status, info->problem));
        } else {
            print_removed(info, options.dry_run != 0);
        }
    }
    ckptd_listing_free(removed);
    fflush(stdout);
    signals_deliver();
    if (code != CKPTD_OK) {
        output_diagnostic("%s", error.message);
        self->failure = error;
    }
}

/* Whether the operands are a run, and then names in it. */
static bool starts_with_run(const arguments *args)
{
    for (size_t i = 1; i < args->operand_count; i++) {
        if (strchr(args->operands[i], '/') != NULL) {
            return false;
        }
    }
    ckptd_listing *listing = NULL;
    ckptd_list(args->path, &listing, NULL);
    const ckptd_info *first = ckptd_listing_get(listing, 0);
    const bool is_run = first != NULL && first->membership != CKPTD_ALONE;
    ckptd_listing_free(listing);
    return is_run;
}

/* The caller frees the result. */
static char *part_of(const char *path, char *(*take)(char *))
{
    char *copy = alloc_check(strdup(path));
    char *part = alloc_check(strdup(take(copy)));
    free(copy);
    return part;
}

/* Those that follow each other in one folder go together, or not at all. Returns how many. */
static size_t remove_siblings(remover *self, char *const *paths, size_t count)
{
    char *parent = part_of(paths[0], dirname);
    ARRAY(char *) names = {0};
    for (bool is_sibling = true; is_sibling && names.count < count;) {
        char *other = part_of(paths[names.count], dirname);
        char *name = part_of(paths[names.count], basename);
        is_sibling = strcmp(other, parent) == 0 && name[0] != '.' && name[0] != '/';
        free(other);
        if (is_sibling) {
            alloc_push(&names, name);
        } else {
            free(name);
        }
    }
    remove_in(self, names.count > 0 ? parent : paths[0], names.items, names.count);
    for (size_t i = 0; i < names.count; i++) {
        free(names.items[i]);
    }
    free((void *)names.items);
    free(parent);
    return names.count > 0 ? names.count : 1;
}

static exit_status run_rm(const arguments *args)
{
    remover self = {.args = args, .removed = cJSON_CreateArray()};
    const size_t count = args->operand_count;
    signals_defer();
    if (args->has_step) {
        for (size_t i = 0; i < count; i++) {
            remove_in(&self, args->operands[i], NULL, 0);
        }
    } else if (count > 1 && starts_with_run(args)) {
        remove_in(&self, args->path, args->operands + 1, count - 1);
    } else {
        for (size_t done = 0; done < count;) {
            done += remove_siblings(&self, args->operands + done, count - done);
        }
    }
    cJSON *reply = output_outcome(&self.failure);
    cJSON_AddBoolToObject(reply, "dry_run", args->pruning.dry_run != 0);
    cJSON_AddItemToObject(reply, "removed", self.removed);
    (args->json ? output_json : cJSON_Delete)(reply);
    return self.failure.code == CKPTD_OK ? EXIT_OK : EXIT_FAILED;
}

const command command_rm = {
    .name = "rm",
    .summary = "Remove checkpoints, with their labels",
    .details =
        "PATH is a checkpoint's folder, or a label, which stands for its checkpoint. It may also\n"
        "be a run, with --step or followed by names in it. Each checkpoint goes out of sight in\n"
        "one step, even a damaged one, and nothing but a checkpoint is removed. It needs\n"
        "--force if a link keeps it, or if no other checkpoint of the run verifies. It is safe\n"
        "beside a job that writes the run. 'ckptctl label --delete' removes only a label.\n"
        "\nExamples:\n"
        "  ckptctl rm runs/gpt2/checkpoint-1500 runs/gpt2/checkpoint-2000\n"
        "  ckptctl rm runs/gpt2 --step 2000 --dry-run\n",
    .operands = {OPERAND_PATH},
    .repeats_first_operand = true,
    .letters = "frR",
    .takes = TAKES_REMOVING | TAKES_JSON,
    .run = run_rm,
};

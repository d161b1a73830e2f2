/* ckptctl label */
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/checkpoint/select.h"
#include "client/cli/commands/commands.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/table.h"
#include "common/interop/lone_file.h"
#include "common/repo/catalog.h"

static int by_name(const void *left, const void *right)
{
    return strcmp(((const label *)left)->name, ((const label *)right)->name);
}

/* `item` is NULL for a label that leads to no checkpoint. */
static void add_label(const label *link, const catalog_item *item, table *rows, cJSON *labels)
{
    table_add(rows, "%s", link->name);
    table_add(rows, "%s", link->target);
    cJSON *object = cJSON_CreateObject();
    cJSON_AddItemToArray(labels, object);
    cJSON_AddStringToObject(object, "name", link->name);
    cJSON_AddStringToObject(object, "target", link->target);
    if (item != NULL) {
        table_add(rows, "%" PRId64, item->step);
        output_add_count(object, "step", (uint64_t)item->step);
    } else {
        table_add(rows, "-");
        cJSON_AddNullToObject(object, "step");
    }
}

static void print_labels(const arguments *args, catalog *list)
{
    label_list *links = &list->links;
    if (links->count > 1) {
        qsort(links->items, links->count, sizeof *links->items, by_name);
    }
    cJSON *reply = output_outcome(NULL);
    cJSON *labels = cJSON_AddArrayToObject(reply, "labels");
    table rows = {.alignment = "llr"};
    table_add_words(&rows, "LABEL CHECKPOINT STEP");
    for (size_t i = 0; i < links->count; i++) {
        const label *link = &links->items[i];
        const catalog_item *item = catalog_find(list, link->target);
        if (link->is_label && (!args->has_step || (item != NULL && item->step == args->step))) {
            add_label(link, item, &rows, labels);
        }
    }
    if (!args->json && labels->child != NULL) {
        table_print(&rows, stdout);
    } else if (!args->json) {
        puts("no labels");
    }
    table_free(&rows);
    (args->json ? output_json : cJSON_Delete)(reply);
}

static ckptd_code list_labels(const arguments *args, ckptd_error *error)
{
    folder run;
    catalog list = {0};
    if (lone_file_is_marked(args->path)) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED, "%s is " LONE_FILE_REFUSAL, args->path);
    }
    TRY(folder_open(args->path, &run, error));
    struct stat status;
    ckptd_code code = catalog_refresh(&run, &list, error);
    if (code == CKPTD_OK && folder_stat(&run, name_index(0).text, &status, error) == CKPTD_OK) {
        code = error_set(error, CKPTD_ERR_INVALID,
                         "%s is one checkpoint: add a name to label it, or give its run to list "
                         "the labels",
                         run.path);
    }
    if (code == CKPTD_OK) {
        print_labels(args, &list);
    }
    catalog_free(&list);
    folder_close(&run);
    return code;
}

static ckptd_code remove_label(const arguments *args, ckptd_error *error)
{
    if (args->has_step) {
        return error_set(error, CKPTD_ERR_INVALID, "--delete takes a label's name, and no step");
    }
    char parent[PATH_MAX];
    char last[PATH_MAX];
    snprintf(parent, sizeof parent, "%s", args->path);
    snprintf(last, sizeof last, "%s", args->path);
    const char *run = args->second_path != NULL ? args->path : dirname(parent);
    const char *name = args->second_path != NULL ? args->second_path : basename(last);
    TRY(ckptd_unlabel(run, name, error));
    if (args->json) {
        cJSON *reply = output_outcome(NULL);
        cJSON_AddStringToObject(reply, "label", name);
        output_json(reply);
    } else {
        fputs("removed the label ", stdout);
        escape_print(stdout, name);
        putchar('\n');
    }
    return CKPTD_OK;
}

static bool is_same_folder(const char *first, const char *second)
{
    struct stat a;
    struct stat b;
    ckptd_error ignored;
    return folder_stat_path(first, &a, &ignored) == CKPTD_OK &&
           folder_stat_path(second, &b, &ignored) == CKPTD_OK && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

/* As for ln(1), the label may be given by its path, if that is in the checkpoint's run. */
static const char *name_of_label(const arguments *args)
{
    const char *slash = strrchr(args->second_path, '/');
    if (slash == NULL) {
        return args->second_path;
    }
    char run[PATH_MAX];
    char above[PATH_MAX];
    snprintf(run, sizeof run, "%.*s/", (int)(slash - args->second_path), args->second_path);
    snprintf(above, sizeof above, "%s/%s", args->path, name_index(0).text);
    struct stat status;
    ckptd_error ignored;
    const bool is_checkpoint = folder_stat_path(above, &status, &ignored) == CKPTD_OK;
    snprintf(above, sizeof above, "%s%s", args->path, is_checkpoint ? "/.." : "");
    return is_same_folder(run, above) ? slash + 1 : args->second_path;
}

static ckptd_code set_label(const arguments *args, ckptd_error *error)
{
    const char *name = name_of_label(args);
    ckptd_label_options options = CKPTD_LABEL_OPTIONS_INIT;
    options.hooks.warn = output_warning;
    options.step = args->step;
    options.has_step = args->has_step;
    ckptd_listing *labelled = NULL;
    TRY(ckptd_label(args->path, name, &options, &labelled, error));
    const ckptd_info *info = ckptd_listing_get(labelled, 0);
    if (args->json) {
        cJSON *reply = output_outcome(NULL);
        cJSON_AddStringToObject(reply, "label", name);
        cJSON_AddItemToObject(reply, "checkpoint",
                              checkpoint_json(info, info->status, info->problem));
        output_json(reply);
    } else {
        escape_print(stdout, name);
        fputs(" -> ", stdout);
        escape_print(stdout, checkpoint_name(info));
        printf(", step %" PRId64 "\n", info->step);
    }
    ckptd_listing_free(labelled);
    return CKPTD_OK;
}

static ckptd_code dispatch(const arguments *args, ckptd_error *error)
{
    if (args->deletes) {
        return remove_label(args, error);
    }
    return args->second_path != NULL ? set_label(args, error) : list_labels(args, error);
}

static exit_status run_label(const arguments *args)
{
    ckptd_error error;
    return dispatch(args, &error) == CKPTD_OK ? EXIT_OK : output_failure(args->json, &error);
}

const command command_label = {
    .name = "label",
    .summary = "Set, move, remove or list labels, which keep checkpoints",
    .details =
        "A label is a symbolic link in the run, and its checkpoint is never pruned. PATH is one\n"
        "checkpoint's folder, a label, or a run, which stands for its latest. The label NAME is\n"
        "made to point at it, wherever it pointed before. With no NAME, the run's labels are\n"
        "listed. It is safe beside a job that writes the run.\n"
        "\nExamples:\n"
        "  ckptctl label runs/gpt2/checkpoint-1500 before-decay\n"
        "  ckptctl label runs/gpt2 best --step 2000\n"
        "  ckptctl label runs/gpt2\n"
        "  ckptctl label runs/gpt2 before-decay --delete\n",
    .operands = {OPERAND_PATH, {"NAME", "a label's name"}},
    .optional_operands = 1,
    .letters = "d",
    .takes = TAKES_LABELLING | TAKES_JSON,
    .run = run_label,
};

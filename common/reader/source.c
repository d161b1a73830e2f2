/* A writer may be at work in the run that holds the path. While it moves a name or a label to a
 * newer checkpoint, the path leads to the older one or, for a moment, nowhere, and the older one
 * may be pruned as it is opened. So opening asks the run first, and starts again if the folder
 * goes. */
#include "common/reader/source.h"

#include <libgen.h>
#include <stdio.h>
#include <string.h>

#include "common/interop/foreign_formats.h"
#include "common/repo/naming.h"

enum { MAX_OPENINGS = 8 };

static bool holds(const folder *top, const char *name)
{
    struct stat status;
    ckptd_error error;
    return folder_stat(top, name, &status, &error) != CKPTD_ERR_NOT_FOUND;
}

/* Whether its path now leads to nothing, or to another folder. */
static bool was_removed(const folder *opened)
{
    struct stat then;
    struct stat now;
    ckptd_error probe;
    if (folder_stat(opened, "", &then, &probe) != CKPTD_OK) {
        return probe.code == CKPTD_ERR_NOT_FOUND;
    }
    if (folder_stat_path(opened->path, &now, &probe) != CKPTD_OK) {
        return probe.code == CKPTD_ERR_NOT_FOUND;
    }
    return now.st_ino != then.st_ino;
}

static ckptd_code removed_meanwhile(const folder *opened, ckptd_error *error)
{
    return error_set(error, CKPTD_ERR_NOT_FOUND, "%s was removed while it was being read",
                     opened->path);
}

/* Opens the checkpoint that a name or a label is on its way to, and otherwise the path itself. */
static ckptd_code open_top(const char *path, folder *top, bool *is_in_run, ckptd_error *error)
{
    char parent[PATH_MAX];
    char name[PATH_MAX];
    snprintf(parent, sizeof parent, "%s", path);
    snprintf(name, sizeof name, "%s", path);
    folder run = FOLDER_CLOSED;
    catalog list = {0};
    const catalog_item *heir = NULL;
    ckptd_error ignored;
    *is_in_run =
        folder_open(dirname(parent), &run, &ignored) == CKPTD_OK && holds(&run, NAME_PENDING);
    if (*is_in_run && naming_is_under_way(&run) &&
        catalog_refresh(&run, &list, &ignored) == CKPTD_OK) {
        heir = naming_find_heir(&run, &list, basename(name));
    }
    ckptd_code code =
        heir != NULL ? folder_follow(&run, heir->name, top, error) : folder_open(path, top, error);
    entry_name target;
    if (heir == NULL && code == CKPTD_ERR_NOT_FOUND && run.fd >= 0 &&
        label_read(&run, basename(name), &target, &ignored) == CKPTD_OK && target.text[0] != '\0') {
        code = folder_follow(&run, target.text, top, error); /* the label may be a file */
    }
    catalog_free(&list);
    folder_close(&run);
    return code;
}

/* A run may hold a manifest.json of the user's own, so that is the last sign to go by. */
static ckptd_code read_top(source *opened, ckptd_error *error)
{
    const folder *top = &opened->top;
    const bool is_written_to = holds(top, NAME_PENDING);
    const bool has_index = !is_written_to && holds(top, name_index(0).text);
    if (!has_index) {
        TRY(catalog_refresh(top, &opened->list, error));
    }
    char real[PATH_MAX];
    ckptd_error ignored;
    const char *name = "";
    if (folder_resolve_path(top->path, real, &ignored) == CKPTD_OK) {
        name = strrchr(real, '/') + 1;
    }
    uint64_t commit = 0;
    int64_t step = 0;
    opened->is_run =
        is_written_to || opened->list.count > 0 ||
        !(has_index || name_parse_checkpoint(name, &commit, &step) || holds(top, NAME_MANIFEST));
    if (opened->is_run && opened->takes_files && opened->list.count == 0) {
        TRY(lone_items_list(top, &opened->list, error));
    }
    if (opened->is_run) {
        return opened->list.count == 0 && was_removed(top) ? removed_meanwhile(top, error)
                                                           : CKPTD_OK;
    }
    catalog_free(&opened->list);
    catalog_item *item = NULL;
    TRY(catalog_item_read_alone(top, name, &item, error));
    if (!array_push(&opened->list, item)) {
        catalog_item_free(item);
        return error_no_memory(error);
    }
    if (item->status != CKPTD_OK && (was_removed(top) || catalog_item_was_replaced(item, top))) {
        return removed_meanwhile(top, error);
    }
    return CKPTD_OK;
}

static ckptd_code follow_path(source *opened, ckptd_error *error)
{
    for (int openings = 1;; openings++) {
        source_close(opened);
        if (opened->takes_files && lone_file_is_marked(opened->asked)) {
            snprintf(opened->top.path, sizeof opened->top.path, "%s", opened->asked);
            return lone_items_add(opened->asked, &opened->list, error);
        }
        bool is_in_run = false;
        ckptd_code code = open_top(opened->asked, &opened->top, &is_in_run, error);
        if (code == CKPTD_OK) {
            code = read_top(opened, error);
        }
        if (code != CKPTD_ERR_NOT_FOUND || !is_in_run || openings == MAX_OPENINGS) {
            return code;
        }
    }
}

static ckptd_code open_path(const char *path, bool takes_files, source *opened, ckptd_error *error)
{
    *opened = (source){.top.fd = -1, .takes_files = takes_files};
    if (path == NULL || !lone_file_is_marked(path)) {
        TRY(foreign_formats_refuse(path, error));
    } else if (!takes_files) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED, "%s is " LONE_FILE_REFUSAL, path);
    }
    if (path == NULL || strlen(path) >= sizeof opened->asked) {
        return folder_open(path, &opened->top, error); /* it words the refusal */
    }
    snprintf(opened->asked, sizeof opened->asked, "%s", path);
    const ckptd_code code = follow_path(opened, error);
    struct stat status;
    ckptd_error ignored;
    if (code == CKPTD_ERR_IO && takes_files && !lone_file_is_marked(path) &&
        folder_stat_path(path, &status, &ignored) == CKPTD_OK && S_ISREG(status.st_mode)) {
        return error_set(
            error, code,
            "%s is no checkpoint: ckptd did not write this file, or its start is damaged", path);
    }
    return code;
}

ckptd_code source_open(const char *path, source *opened, ckptd_error *error)
{
    return open_path(path, false, opened, error);
}

ckptd_code source_open_to_read(const char *path, source *opened, ckptd_error *error)
{
    return open_path(path, true, opened, error);
}

ckptd_code source_open_run(const folder *run, source *opened, ckptd_error *error)
{
    *opened = (source){.top.fd = -1, .is_run = true};
    TRY(folder_reopen(run, &opened->top, error));
    return catalog_refresh(&opened->top, &opened->list, error);
}

ckptd_code source_refresh(source *opened, ckptd_error *error)
{
    if (opened->is_run && (opened->list.count == 0 || !opened->list.items[0]->is_file)) {
        return catalog_refresh(&opened->top, &opened->list, error);
    }
    return follow_path(opened, error);
}

ckptd_code source_explain(const source *from, catalog_item *item, const folder *opened,
                          ckptd_error *error)
{
    if (item->is_file) {
        return error_code(error);
    }
    if (from->is_run) {
        return catalog_item_explain(&from->top, item, opened, error);
    }
    if (error->code == CKPTD_ERR_DAMAGED &&
        (was_removed(opened) || catalog_item_was_replaced(item, opened))) {
        return removed_meanwhile(opened, error);
    }
    return error_code(error);
}

ckptd_code source_open_item(const source *from, catalog_item *item, folder *opened,
                            ckptd_error *error)
{
    if (from->is_run || item->status != CKPTD_OK) {
        return catalog_item_open(&from->top, item, opened, error);
    }
    return folder_reopen(&from->top, opened, error);
}

ckptd_code source_open_file(const source *from, catalog_item *item, folder *place,
                            lone_file **opened, ckptd_error *error)
{
    *place = from->top;
    place->fd = -1;
    if (from->is_run) {
        const size_t length = strlen(place->path);
        snprintf(place->path + length, sizeof place->path - length, "/%s", item->name);
    }
    return lone_items_open(place->path, item, opened, error);
}

ckptd_info source_describe(const char *path, const catalog_item *item)
{
    ckptd_info info = {.path = path,
                       .commit = item->commit,
                       .step = item->step,
                       .status = item->status,
                       .problem = item->problem,
                       .membership = item->membership,
                       .kind = item->is_file ? CKPTD_LONE_FILE : CKPTD_PACKS};
    if (item->status != CKPTD_OK) {
        return info;
    }
    const manifest *root = &item->root;
    const save_meta *meta = &root->meta;
    if (meta->is_capture) {
        info.kind = CKPTD_CAPTURED;
    }
    info.format_version = root->version;
    info.ranks = meta->ranks;
    info.epoch = meta->epoch;
    info.sequence = meta->sequence;
    info.lineage = meta->lineage;
    info.time_ms = (int64_t)meta->time_ms;
    info.tensor_count = root->totals.tensors;
    info.raw_bytes = root->totals.raw_bytes;
    info.new_bytes = index_new_bytes(&root->totals);
    info.stored_bytes = root->totals.stored_bytes;
    info.metrics = meta->metrics;
    info.metric_count = meta->metric_count;
    info.nan_tensors = root->totals.nan_tensors;
    info.duplicate_of = item->duplicate_of != NULL ? item->duplicate_of->name : NULL;
    info.name = meta->name;
    info.second_name = meta->second_name;
    info.saved_labels = meta->labels;
    info.saved_label_count = meta->label_count;
    return info;
}

void source_close(source *opened)
{
    folder_close(&opened->top);
    catalog_free(&opened->list);
}

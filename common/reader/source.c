#include "common/reader/source.h"

#include <string.h>

#include "common/interop/foreign_formats.h"
#include "common/store/posix.h"

static bool holds(const folder *top, const char *name)
{
    struct stat status;
    ckptd_error error;
    return folder_stat(top, name, &status, &error) != CKPTD_ERR_NOT_FOUND;
}

/* Whether the folder at `path` has a checkpoint's name. If not, *item is zeroed. */
static bool parse_own_name(const char *path, catalog_item *item)
{
    *item = (catalog_item){0};
    char real[PATH_MAX];
    ckptd_error ignored;
    if (folder_resolve_path(path, real, &ignored) != CKPTD_OK) {
        return false;
    }
    catalog_item parsed = {0};
    if (!name_parse_checkpoint(strrchr(real, '/') + 1, &parsed.commit, &parsed.step)) {
        return false;
    }
    *item = parsed;
    return true;
}

ckptd_code source_open(const char *path, source *opened, ckptd_error *error)
{
    *opened = (source){.top.fd = -1};
    TRY(foreign_formats_refuse(path, error));
    TRY(folder_open(path, &opened->top, error));
    TRY(catalog_list(&opened->top, &opened->list, error));

    /* A run may hold a manifest.json of the user's own, so the signs of a run come first. */
    catalog_item item;
    const bool is_named = parse_own_name(path, &item);
    opened->is_run = opened->list.count > 0 || holds(&opened->top, NAME_PENDING) ||
                     !(is_named || holds(&opened->top, NAME_MANIFEST) ||
                       holds(&opened->top, name_index(0).text));
    if (!opened->is_run && !array_push(&opened->list, item)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

ckptd_code source_open_run(const folder *run, source *opened, ckptd_error *error)
{
    *opened = (source){.top.fd = -1, .is_run = true};
    TRY(folder_reopen(run, &opened->top, error));
    return catalog_list(&opened->top, &opened->list, error);
}

/* Whether its path now leads to nothing, or to another folder. */
static bool was_removed(const folder *opened)
{
    struct stat then;
    struct stat now;
    ckptd_error probe;
    if (folder_stat(opened, "", &then, &probe) != CKPTD_OK) {
        return false;
    }
    if (folder_stat_path(opened->path, &now, &probe) != CKPTD_OK) {
        return probe.code == CKPTD_ERR_NOT_FOUND;
    }
    return now.st_ino != then.st_ino;
}

ckptd_code source_explain(const source *from, catalog_item item, const folder *opened,
                          ckptd_error *error)
{
    if (from->is_run) {
        return catalog_explain(&from->top, item, opened, error);
    }
    if (error->code == CKPTD_ERR_DAMAGED && was_removed(opened)) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s was removed while it was being read",
                         opened->path);
    }
    return error_code(error);
}

ckptd_code source_open_item(const source *from, catalog_item item, folder *opened, manifest *parsed,
                            ckptd_error *error)
{
    if (from->is_run) {
        return catalog_open(&from->top, item, opened, parsed, error);
    }
    TRY(folder_reopen(&from->top, opened, error));
    if (manifest_read(posix_store(opened), parsed, error) == CKPTD_OK) {
        return CKPTD_OK;
    }
    const ckptd_code code = source_explain(from, item, opened, error);
    folder_close(opened);
    return code;
}

ckptd_info source_describe(const char *path, catalog_item item, const manifest *parsed)
{
    const save_meta *meta = &parsed->meta;
    return (ckptd_info){
        .path = path,
        .commit = item.commit,
        .step = meta->step,
        .format_version = MANIFEST_VERSION,
        .ranks = meta->ranks,
        .epoch = meta->epoch,
        .sequence = meta->sequence,
        .lineage = meta->lineage,
        .time_ms = (int64_t)meta->time_ms,
        .tensor_count = parsed->totals.tensors,
        .raw_bytes = parsed->totals.raw_bytes,
        .new_bytes = index_new_bytes(&parsed->totals),
        .stored_bytes = parsed->totals.stored_bytes,
        .metrics = meta->metrics,
        .metric_count = meta->metric_count,
        .nan_tensors = parsed->totals.nan_tensors,
    };
}

void source_close(source *opened)
{
    folder_close(&opened->top);
    catalog_free(&opened->list);
}

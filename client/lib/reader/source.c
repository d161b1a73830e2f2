#include "client/lib/reader/source.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/interop/foreign_formats.h"

static bool holds(const folder *top, const char *name)
{
    struct stat status;
    ckptd_error error;
    return folder_stat(top, name, &status, &error) != CKPTD_ERR_NOT_FOUND;
}

ckptd_code source_open(const char *path, source *opened, ckptd_error *error)
{
    *opened = (source){.top.fd = -1};
    TRY(foreign_formats_refuse(path, error));
    TRY(folder_open(path, &opened->top, error));
    TRY(catalog_list(&opened->top, &opened->list, error));

    /* A run may hold a manifest.json of the user's own, so the signs of a run come first. */
    char real[PATH_MAX];
    ckptd_error ignored;
    const char *name =
        folder_resolve_path(path, real, &ignored) == CKPTD_OK ? strrchr(real, '/') : NULL;
    catalog_item item = {0};
    const bool named = name != NULL && name_parse_checkpoint(name + 1, &item.commit, &item.step);
    opened->is_run =
        opened->list.count > 0 || holds(&opened->top, NAME_PENDING) ||
        !(named || holds(&opened->top, NAME_MANIFEST) || holds(&opened->top, name_index(0).text));
    return opened->is_run || array_push(&opened->list, named ? item : (catalog_item){0})
               ? CKPTD_OK
               : error_no_memory(error);
}

ckptd_code source_open_run(const folder *run, source *opened, ckptd_error *error)
{
    *opened = (source){.top.fd = -1, .is_run = true};
    TRY(folder_reopen(run, &opened->top, error));
    return catalog_list(&opened->top, &opened->list, error);
}

ckptd_code source_explain(const source *from, catalog_item item, const folder *opened,
                          ckptd_error *error)
{
    if (from->is_run) {
        return catalog_explain(&from->top, item, opened, error);
    }
    struct stat then;
    struct stat now;
    ckptd_error probe;
    if (error->code == CKPTD_ERR_DAMAGED && folder_stat(opened, "", &then, &probe) == CKPTD_OK &&
        (folder_stat_path(opened->path, &now, &probe) == CKPTD_OK
             ? now.st_ino != then.st_ino
             : probe.code == CKPTD_ERR_NOT_FOUND)) {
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
    if (manifest_read(opened, parsed, error) == CKPTD_OK) {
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

#include "client/lib/edit/lookup.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>

#include "common/interop/foreign_formats.h"
#include "common/reader/reader.h"
#include "common/repo/naming.h"
#include "common/repo/retention.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"

enum { MAX_LABEL_CHAIN = 40, NAMING_PATIENCE_MS = 2000, NAMING_POLL_MS = 2 };

static ckptd_code split_as_given(const char *path, split_path *split, ckptd_error *error)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    const char *name = basename(copy);
    if (strlen(path) >= sizeof copy || strlen(name) >= sizeof split->name.text) {
        return error_errno(error, ENAMETOOLONG, "%.100s...", path);
    }
    split->name = name_entry(name);
    snprintf(copy, sizeof copy, "%s", path);
    snprintf(split->parent, sizeof split->parent, "%s", dirname(copy));
    return CKPTD_OK;
}

ckptd_code lookup_split(const char *path, split_path *split, ckptd_error *error)
{
    if (path == NULL || path[0] == '\0') {
        return error_set(error, CKPTD_ERR_INVALID, "the path is empty");
    }
    TRY(split_as_given(path, split, error));
    if (strcmp(split->name.text, ".") == 0 || strcmp(split->name.text, "..") == 0) {
        char real[PATH_MAX];
        TRY(folder_resolve_path(path, real, error));
        TRY(split_as_given(real, split, error));
    }
    if (split->name.text[0] == '/') {
        return error_set(error, CKPTD_ERR_INVALID, "%s is not a checkpoint", path);
    }
    return CKPTD_OK;
}

ckptd_code lookup_open_run(const char *path, source *run, ckptd_error *error)
{
    *run = (source){.top.fd = -1, .is_run = true};
    TRY(folder_open(path, &run->top, error));
    lookup_await_names(&run->top);
    return lookup_refresh(run, error);
}

ckptd_code lookup_refresh(source *run, ckptd_error *error)
{
    TRY(source_refresh(run, error));
    return retention_add_inner_links(&run->top, &run->list, error);
}

void lookup_await_names(const folder *run)
{
    const uint64_t began_ms = clock_ms();
    while (naming_is_under_way(run) && clock_ms() - began_ms < NAMING_PATIENCE_MS) {
        clock_sleep_ms(NAMING_POLL_MS);
    }
}

static const label *find_label(const label_list *links, const char *name)
{
    for (size_t i = 0; i < links->count; i++) {
        if (links->items[i].is_label && strcmp(links->items[i].name, name) == 0) {
            return &links->items[i];
        }
    }
    return NULL;
}

const char *lookup_follow_labels(const catalog *list, const char *name)
{
    for (int hops = 0; hops < MAX_LABEL_CHAIN && catalog_find(list, name) == NULL; hops++) {
        const label *link = find_label(&list->links, name);
        if (link == NULL) {
            break;
        }
        name = link->target;
    }
    return name;
}

ckptd_code lookup_choose(source *from, bool has_step, int64_t step, const ckptd_hooks *hooks,
                         catalog_item **chosen, ckptd_error *error)
{
    const ckptd_read_options options = {.step = step, .has_step = has_step};
    *chosen = selection_find(from, &options, &(rejected_items){0});
    if (*chosen == NULL && has_step) {
        return selection_no_such_step(from, step, error);
    }
    const bool has_others =
        from->is_run && !has_step && selection_note_others(from, *chosen, error);
    if (*chosen == NULL && !has_others) {
        error_format(error, CKPTD_ERR_EMPTY, "%s has no ckptd checkpoint", from->top.path);
        foreign_formats_mention(from->top.path, error);
    }
    if (*chosen == NULL) {
        return error_code(error);
    }
    if (has_others) {
        hooks_warn(hooks, "%s. The latest is '%s'", error->message, (*chosen)->name);
    }
    if ((*chosen)->status != CKPTD_OK) {
        return error_set(error, (*chosen)->status, "%s", (*chosen)->problem);
    }
    return CKPTD_OK;
}

ckptd_code lookup_verify(const folder *parent, const char *name, const ckptd_hooks *hooks,
                         ckptd_error *error)
{
    char path[PATH_MAX + sizeof(entry_name) + 1];
    snprintf(path, sizeof path, "%s/%s", parent->path, name);
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.hooks = *hooks;
    ckptd_reader *reader = NULL;
    TRY(reader_open(path, &options, &reader, error));
    const ckptd_code code = reader_verify(reader, error);
    reader_close(reader);
    return code;
}

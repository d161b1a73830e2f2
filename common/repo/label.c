/* A label is drafted as a link in the epoch before its checkpoint is committed, and renamed into
 * the run afterwards, over the old one. So it always points at a whole checkpoint.
 *
 * A crash in between leaves the draft, and recovery publishes it. A draft whose commit failed is
 * deleted. If a draft cannot be published, the others still are, and the last failure is returned.
 */
#include "common/repo/label.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DRAFT_PREFIX "label."

/* CKPTD_ERR_INVALID if `name` is there and is no label. */
static ckptd_code read_target(const folder *parent, const char *name, catalog_item *target,
                              ckptd_error *error)
{
    char text[sizeof(short_name)];
    *target = (catalog_item){0};
    TRY(folder_read_link(parent, name, text, sizeof text, error));
    if (!name_parse_checkpoint(text, &target->commit, &target->step)) {
        return error_set(error, CKPTD_ERR_INVALID, "%s/%s is not a label", parent->path, name);
    }
    return CKPTD_OK;
}

static int compare_labels(const void *left, const void *right)
{
    return strcmp(((const label *)left)->name, ((const label *)right)->name);
}

ckptd_code label_list_read(const folder *run, label_list *list, ckptd_error *error)
{
    *list = (label_list){0};
    folder_items names;
    TRY(folder_list(run, &names, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < names.count; i++) {
        if (!names.items[i].is_link) {
            continue;
        }
        label next = {.name = names.items[i].name};
        code = read_target(run, next.name, &next.target, error);
        if (code == CKPTD_ERR_INVALID || code == CKPTD_ERR_NOT_FOUND) {
            code = CKPTD_OK;
        } else if (code == CKPTD_OK && !array_push(list, next)) {
            code = error_no_memory(error);
        }
    }
    list->names = names.names;
    names.names = (arena){0};
    folder_items_free(&names);
    if (list->count > 1) {
        qsort(list->items, list->count, sizeof *list->items, compare_labels);
    }
    return code;
}

void label_list_free(label_list *list)
{
    free(list->items);
    arena_free(&list->names);
    *list = (label_list){0};
}

bool label_points_at(const label *link, catalog_item item)
{
    return link->target.commit == item.commit && link->target.step == item.step;
}

ckptd_code label_draft(const folder *run, const char *epoch_path, const save_meta *meta,
                       catalog_item target, ckptd_error *error)
{
    if (meta->label_count == 0) {
        return CKPTD_OK;
    }
    folder drafts;
    ckptd_code code = folder_open_in(run, epoch_path, &drafts, error);
    for (size_t i = 0; code == CKPTD_OK && i < meta->label_count; i++) {
        char name[sizeof DRAFT_PREFIX + CKPTD_MAX_KEY_BYTES];
        snprintf(name, sizeof name, DRAFT_PREFIX "%s", meta->labels[i]);
        code = folder_remove(&drafts, name, error);
        if (code == CKPTD_OK) {
            code = folder_make_link(&drafts, name, catalog_name(target).text, error);
        }
    }
    if (code == CKPTD_OK) {
        code = folder_sync(&drafts, error);
    }
    folder_close(&drafts);
    return code;
}

/* A failed commit's number is used again, so the name alone does not show whose draft this is. */
static ckptd_code is_committed(const folder *run, const char *draft_path, const char *name,
                               bool *committed, ckptd_error *error)
{
    *committed = false;
    catalog_item target;
    manifest parsed;
    ckptd_code code = read_target(run, draft_path, &target, error);
    if (code == CKPTD_OK) {
        code = catalog_open(run, target, NULL, &parsed, error);
    }
    if (code != CKPTD_OK) {
        return catalog_failure_may_pass(code) ? code : CKPTD_OK;
    }
    for (size_t i = 0; i < parsed.meta.label_count; i++) {
        *committed |= strcmp(parsed.meta.labels[i], name) == 0;
    }
    manifest_free(&parsed);
    return CKPTD_OK;
}

static ckptd_code publish_one(const folder *run, const char *draft_path, const char *name,
                              ckptd_error *error)
{
    bool committed = false;
    TRY(is_committed(run, draft_path, name, &committed, error));
    if (!committed) {
        return folder_remove(run, draft_path, error);
    }
    catalog_item old;
    const ckptd_code code = read_target(run, name, &old, error);
    if (code == CKPTD_ERR_INVALID) {
        TRY(folder_remove(run, draft_path, error));
        return error_set(error, CKPTD_ERR_INVALID, "%s/%s is in the way, and is not a label",
                         run->path, name);
    }
    if (code != CKPTD_ERR_NOT_FOUND) {
        TRY(code);
    }
    TRY(folder_rename(run, draft_path, name, error));
    return folder_sync(run, error);
}

ckptd_code label_publish(const folder *run, const char *epoch_path, ckptd_error *error)
{
    folder drafts;
    folder_items names;
    TRY(folder_open_in(run, epoch_path, &drafts, error));
    ckptd_code result = folder_list(&drafts, &names, error);
    folder_close(&drafts);
    TRY(result);
    for (size_t i = 0; i < names.count; i++) {
        const char *draft = names.items[i].name;
        ckptd_error failure;
        if (strncmp(draft, DRAFT_PREFIX, strlen(DRAFT_PREFIX)) == 0 &&
            publish_one(run, name_in(epoch_path, draft).text, draft + strlen(DRAFT_PREFIX),
                        &failure) != CKPTD_OK) {
            *error = failure;
            result = error_prefix(error, "publishing the label '%s'", draft + strlen(DRAFT_PREFIX));
        }
    }
    folder_items_free(&names);
    return result;
}

ckptd_code label_remove(const folder *run, const char *epoch_path, const char *name,
                        ckptd_error *error)
{
    const inner_path discarded = name_in(epoch_path, NAME_DISCARDED);
    TRY(folder_remove(run, discarded.text, error));
    TRY(folder_rename(run, name, discarded.text, error));
    return folder_remove(run, discarded.text, error);
}

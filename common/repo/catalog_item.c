/* A child of a run is a checkpoint if it has one of three signs: a default name, a manifest of
 * ours, or an index. So no single lost file hides one. Where the manifest cannot be read, the first
 * line of the index still says which save it is. */
#include "common/repo/catalog_item.h"

#include <stdlib.h>
#include <string.h>

#include "common/store/posix.h"

static catalog_item *create(const char *name)
{
    const size_t size = strlen(name) + 1;
    catalog_item *item = calloc(1, sizeof *item + size);
    if (item == NULL) {
        return NULL;
    }
    memcpy(item->name, name, size);
    uint64_t commit = 0;
    int64_t step = 0;
    if (name_parse_checkpoint(name, &commit, &step)) {
        item->naming = NAMING_DEFAULT;
        item->stored_commit = commit;
        item->step = step;
    }
    return item;
}

catalog_item *catalog_item_create_file(const char *name)
{
    catalog_item *item = create(name);
    if (item != NULL) {
        item->is_file = true;
    }
    return item;
}

void catalog_item_free(catalog_item *item)
{
    if (item != NULL) {
        manifest_free(&item->root);
        free(item->problem);
        free(item);
    }
}

ckptd_code catalog_item_note_problem(catalog_item *item, ckptd_error *error)
{
    item->status = error->code;
    item->problem = item->status == CKPTD_ERR_NO_MEMORY ? NULL : strdup(error->message);
    return item->problem != NULL ? CKPTD_OK : error_no_memory(error);
}

static bool is_named(const char *name, const char *other)
{
    return other != NULL && strcmp(name, other) == 0;
}

static void take_meta(catalog_item *item)
{
    const save_meta *meta = &item->root.meta;
    const uint64_t commit = item->root.commit;
    if (item->naming == NAMING_DEFAULT && item->step == meta->step &&
        (commit == 0 || commit == item->stored_commit)) {
        return;
    }
    item->stored_commit = commit;
    item->step = meta->step;
    if (is_named(item->name, meta->name)) {
        item->naming = NAMING_GIVEN;
    } else if (is_named(item->name, meta->second_name)) {
        item->naming = NAMING_SECOND;
    } else {
        item->naming = meta_has_name(meta, item->name) ? NAMING_LABEL : NAMING_OTHER;
    }
}

static ckptd_code read_contents(const folder *checkpoint, catalog_item *item, ckptd_error *error)
{
    const store files = posix_store(checkpoint);
    if (manifest_read(files, &item->root, error) != CKPTD_OK) {
        TRY(catalog_item_note_problem(item, error));
        if (item->naming != NAMING_DEFAULT &&
            index_read_meta(files, &item->root.memory, &item->root.meta, error) ==
                CKPTD_ERR_NO_MEMORY) {
            return CKPTD_ERR_NO_MEMORY;
        }
    }
    if (catalog_item_has_meta(item)) {
        take_meta(item);
    }
    return CKPTD_OK;
}

static bool is_absent(const folder *parent, const char *name)
{
    struct stat status;
    ckptd_error ignored;
    return folder_stat(parent, name, &status, &ignored) == CKPTD_ERR_NOT_FOUND;
}

bool catalog_item_was_replaced(const catalog_item *item, const folder *opened)
{
    manifest now;
    ckptd_error ignored;
    if (folder_is_gone(opened, ".")) {
        return true;
    }
    if (manifest_read(posix_store(opened), &now, &ignored) != CKPTD_OK) {
        return false;
    }
    const bool differs =
        item->status == CKPTD_ERR_DAMAGED ||
        (item->status == CKPTD_OK && !meta_is_same_save(&now.meta, &item->root.meta));
    manifest_free(&now);
    return differs;
}

/* Whether its name now leads to nothing, or to another folder than `opened`. */
static bool has_moved(const folder *run, const catalog_item *item, const folder *opened)
{
    struct stat now;
    struct stat then;
    ckptd_error ignored;
    const ckptd_code code = folder_stat(run, item->name, &now, &ignored);
    if (code != CKPTD_OK) {
        return code == CKPTD_ERR_NOT_FOUND;
    }
    return (!item->is_link && folder_stat(opened, "", &then, &ignored) == CKPTD_OK &&
            then.st_ino != now.st_ino) ||
           catalog_item_was_replaced(item, opened);
}

static ckptd_code was_removed(const folder *run, catalog_item *item, ckptd_error *error)
{
    item->is_stale = true;
    return error_set(error, CKPTD_ERR_NOT_FOUND, "%s/%s was removed while it was being read",
                     run->path, item->name);
}

static ckptd_code open_folder(const folder *run, const catalog_item *item, folder *opened,
                              ckptd_error *error)
{
    if (!item->is_link) {
        return folder_open_in(run, item->name, opened, error);
    }
    if (folder_follow(run, item->name, opened, error) == CKPTD_OK) {
        return CKPTD_OK;
    }
    error->code = CKPTD_ERR_UNSUPPORTED;
    return error_suffix(error, " (it is a link: bring its target back, or remove it)");
}

/* A link that leads nowhere may be a checkpoint on a disk that is not mounted, if it has a default
 * name or that of its target. It must not be passed over in silence. */
static bool link_may_be_checkpoint(const folder *run, const catalog_item *item)
{
    struct stat status;
    ckptd_error ignored;
    if (folder_stat(run, name_in(item->name, NAME_MANIFEST).text, &status, &ignored) == CKPTD_OK) {
        return true;
    }
    char target[PATH_MAX];
    folder_read_link(run, item->name, target, sizeof target, &ignored);
    const char *slash = strrchr(target, '/');
    return (item->naming == NAMING_DEFAULT || (slash != NULL && is_named(item->name, slash + 1))) &&
           is_absent(run, name_in(item->name, "").text);
}

static ckptd_code read_child(const folder *run, catalog_item *item, bool *is_checkpoint,
                             ckptd_error *error)
{
    *is_checkpoint = !item->is_link || link_may_be_checkpoint(run, item);
    if (!*is_checkpoint) {
        return CKPTD_OK;
    }
    folder opened;
    ckptd_code code = open_folder(run, item, &opened, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return code;
    }
    if (code != CKPTD_OK) {
        item->is_closed = true;
        return catalog_item_note_problem(item, error);
    }
    code = read_contents(&opened, item, error);
    if (code == CKPTD_OK && item->status != CKPTD_OK) {
        if (has_moved(run, item, &opened)) {
            code = was_removed(run, item, error);
        }
        *is_checkpoint = item->naming == NAMING_DEFAULT || item->status == CKPTD_ERR_UNSUPPORTED ||
                         !is_absent(&opened, name_index(0).text);
    }
    folder_close(&opened);
    return code;
}

ckptd_code catalog_item_read(const folder *run, const folder_item *child, catalog_item **item,
                             ckptd_error *error)
{
    *item = create(child->name);
    if (*item == NULL) {
        return error_no_memory(error);
    }
    (*item)->inode = child->inode;
    (*item)->is_link = child->is_link;
    bool is_checkpoint = false;
    const ckptd_code code = read_child(run, *item, &is_checkpoint, error);
    if (code != CKPTD_OK || !is_checkpoint) {
        catalog_item_free(*item);
        *item = NULL;
    }
    return code;
}

ckptd_code catalog_item_read_alone(const folder *checkpoint, const char *name, catalog_item **item,
                                   ckptd_error *error)
{
    *item = create(name);
    if (*item == NULL) {
        return error_no_memory(error);
    }
    if (read_contents(checkpoint, *item, error) != CKPTD_OK) {
        catalog_item_free(*item);
        *item = NULL;
        return error_code(error);
    }
    (*item)->commit = (*item)->stored_commit;
    return CKPTD_OK;
}

ckptd_code catalog_item_explain(const folder *run, catalog_item *item, const folder *opened,
                                ckptd_error *error)
{
    if ((error->code == CKPTD_ERR_DAMAGED || error->code == CKPTD_ERR_IO) &&
        has_moved(run, item, opened)) {
        return was_removed(run, item, error);
    }
    return error_code(error);
}

ckptd_code catalog_item_open(const folder *run, catalog_item *item, folder *opened,
                             ckptd_error *error)
{
    opened->fd = -1;
    if (item->status != CKPTD_OK) {
        return error_set(error, item->status, "%s", item->problem);
    }
    manifest now;
    ckptd_code code = open_folder(run, item, opened, error);
    if (code == CKPTD_OK && manifest_read(posix_store(opened), &now, error) != CKPTD_OK) {
        code = catalog_item_explain(run, item, opened, error);
    } else if (code == CKPTD_OK) {
        if (!meta_is_same_save(&now.meta, &item->root.meta)) {
            code = was_removed(run, item, error);
        }
        manifest_free(&now);
    }
    if (code != CKPTD_OK) {
        item->is_stale = true;
        folder_close(opened);
    }
    return code;
}

bool catalog_failure_may_pass(ckptd_code code)
{
    return code == CKPTD_ERR_IO || code == CKPTD_ERR_NO_MEMORY;
}

#include "client/lib/edit/destination.h"

#include <libgen.h>
#include <stdio.h>
#include <string.h>

#include "common/repo/scratch.h"
#include "common/util/hooks.h"

static bool is_checkpoint(const char *path)
{
    source found;
    ckptd_error ignored;
    struct stat status;
    /* A manifest.json that cannot be read may be anybody's. */
    const bool is_one =
        source_open(path, &found, &ignored) == CKPTD_OK && !found.is_run &&
        (found.list.items[0]->status == CKPTD_OK || found.list.items[0]->naming == NAMING_DEFAULT ||
         folder_stat(&found.top, name_index(0).text, &status, &ignored) == CKPTD_OK);
    source_close(&found);
    return is_one;
}

static ckptd_code locate(const char *asked, const char *own_name, split_path *path,
                         ckptd_error *error)
{
    if (asked == NULL || asked[0] == '\0') {
        return error_set(error, CKPTD_ERR_INVALID, "the copy's path is empty");
    }
    struct stat status;
    const bool is_there = folder_stat_path(asked, &status, error) == CKPTD_OK;
    const bool goes_into = is_there ? S_ISDIR(status.st_mode) && !is_checkpoint(asked)
                                    : asked[strlen(asked) - 1] == '/';
    if (!goes_into || strlen(asked) >= sizeof path->parent) {
        return lookup_split(asked, path, error);
    }
    snprintf(path->parent, sizeof path->parent, "%s", asked);
    path->name = name_entry(own_name);
    return CKPTD_OK;
}

static size_t count_missing_levels(const char *path)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    struct stat status;
    ckptd_error ignored;
    size_t count = 0;
    for (char *level = copy; strcmp(level, ".") != 0 &&
                             folder_stat_path(level, &status, &ignored) == CKPTD_ERR_NOT_FOUND;
         level = dirname(level)) {
        count++;
    }
    return count;
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* Whether `inner` is the folder `outer`, or lies anywhere below it. */
static bool lies_in(const folder *inner, const struct stat *outer)
{
    char path[PATH_MAX] = ".";
    struct stat below = {0};
    struct stat status;
    ckptd_error ignored;
    for (size_t used = 1;
         used + sizeof "/.." <= sizeof path &&
         folder_stat(inner, path, &status, &ignored) == CKPTD_OK && !is_same_file(&status, &below);
         below = status) {
        if (is_same_file(&status, outer)) {
            return true;
        }
        used += (size_t)snprintf(path + used, sizeof path - used, "/..");
    }
    return false;
}

/* CKPTD_ERR_NOT_FOUND if the name is free, and CKPTD_OK if what has it may be replaced. */
static ckptd_code check_holder(const destination *place, struct stat *holder, ckptd_error *error)
{
    TRY(folder_stat(&place->parent, place->path.name.text, holder, error));
    char path[PATH_MAX + sizeof(entry_name) + 1];
    snprintf(path, sizeof path, "%s/%s", place->parent.path, place->path.name.text);
    if (!S_ISDIR(holder->st_mode) || !is_checkpoint(path)) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "%s exists, and is %s: remove it, or give the copy another name", path,
                         S_ISLNK(holder->st_mode) ? "a link" : "not a ckptd checkpoint");
    }
    if (!place->may_replace) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "%s is a checkpoint already: pass --force to replace it", path);
    }
    return CKPTD_OK;
}

ckptd_code destination_open(const char *asked, const char *own_name, const folder *original,
                            bool may_replace, destination *opened, ckptd_error *error)
{
    *opened = (destination){.parent.fd = -1, .may_replace = may_replace};
    struct stat status;
    TRY(locate(asked, own_name, &opened->path, error));
    if (opened->path.name.text[0] == '.') {
        return error_set(error, CKPTD_ERR_INVALID,
                         "the name '%s' starts with a \".\", so no listing would show the copy",
                         opened->path.name.text);
    }
    opened->made_levels = count_missing_levels(opened->path.parent);
    TRY(folder_create(opened->path.parent, &opened->parent, error));
    TRY(folder_stat(original, "", &status, error));
    if (lies_in(&opened->parent, &status)) {
        return error_set(error, CKPTD_ERR_INVALID, "%s cannot be copied into itself",
                         original->path);
    }
    if (folder_stat(&opened->parent, opened->path.name.text, &status, error) == CKPTD_OK &&
        lies_in(original, &status)) {
        return error_set(error, CKPTD_ERR_INVALID, "%s cannot be copied onto itself",
                         original->path);
    }
    const ckptd_code code = check_holder(opened, &status, error);
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

/* The rename itself refuses to replace anything but an empty folder. */
ckptd_code destination_publish(const destination *place, const char *draft,
                               const ckptd_hooks *hooks, ckptd_error *error)
{
    const folder *parent = &place->parent;
    const char *name = place->path.name.text;
    struct stat status;
    const ckptd_code code = check_holder(place, &status, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        TRY(folder_rename(parent, draft, name, error));
        return folder_sync(parent, error);
    }
    TRY(code);
    short_name replaced;
    ckptd_error failure;
    TRY(scratch_hide(parent, name, &replaced, error));
    if (folder_rename(parent, draft, name, error) != CKPTD_OK) {
        folder_rename(parent, replaced.text, name, &failure);
        return error_code(error);
    }
    TRY(folder_sync(parent, error));
    if (scratch_sweep(parent, &failure) != CKPTD_OK) {
        hooks_warn(hooks, "not all of what was replaced is deleted: %s", failure.message);
    }
    return CKPTD_OK;
}

void destination_close(destination *place)
{
    folder_close(&place->parent);
    split_path level = place->path;
    for (size_t i = 0; i < place->made_levels; i++) {
        char path[PATH_MAX];
        folder above;
        ckptd_error ignored;
        memcpy(path, level.parent, sizeof path);
        if (lookup_split(path, &level, &ignored) != CKPTD_OK) {
            return;
        }
        if (folder_open(level.parent, &above, &ignored) == CKPTD_OK) {
            folder_remove_empty(&above, level.name.text);
            folder_close(&above);
        }
    }
}

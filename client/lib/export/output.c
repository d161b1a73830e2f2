/* Opening locks the folder, checks that no file is in the way, and makes the draft. Publishing
 * checks again, and then goes in this order, with a sync after each step:
 *
 *     remove the old entry points -> remove the other old files -> move the new files up
 *     -> move the new entry point up
 *
 * A failure or a crash before the first step changes nothing but the draft, which closing or the
 * next export removes. One between the steps leaves no entry point, so nothing loads a mixture. */
#include "client/lib/export/output.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#include "common/fs/sys.h"
#include "common/fs/tree_copy.h"
#include "common/util/token.h"

#define DRAFT_PREFIX ".ckptd-export-"

/* from_pretrained applies an adapter that lies beside a model, so a model replaces one too. An
 * adapter leaves a model alone, since that may be its base. */
static bool is_entry_point(const output *out, const char *name)
{
    return strcmp(name, "adapter_model.safetensors") == 0 ||
           (!out->is_adapter && (strcmp(name, "model.safetensors") == 0 ||
                                 strcmp(name, "model.safetensors.index.json") == 0));
}

bool output_expects(const output *out, const char *name)
{
    for (size_t i = 0; i < out->expected.count; i++) {
        if (strcmp(out->expected.items[i], name) == 0) {
            return true;
        }
    }
    return false;
}

static bool is_in_the_way(const output *out, const char *name)
{
    return is_entry_point(out, name) || output_expects(out, name) ||
           strcmp(name, "adapter_config.json") == 0 ||
           (strcmp(name, "generation_config.json") == 0 && output_expects(out, "config.json")) ||
           (!out->is_adapter && fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name, 0) == 0);
}

static ckptd_code refuse(const output *out, const char *path, bool can_force, ckptd_error *error)
{
    return error_set(error, CKPTD_ERR_INVALID, "%s/%s exists already: export to another folder%s",
                     out->top.path, path,
                     can_force ? ", or replace it with --force (force=True)" : "");
}

/* A subfolder may be there already, and then keeps its other files. */
static ckptd_code check_nested(const output *out, const char *path, ckptd_error *error)
{
    for (size_t length = 0; path[length] != '\0';) {
        length += strcspn(path + length, "/");
        char start[PATH_MAX];
        snprintf(start, sizeof start, "%.*s", (int)length, path);
        struct stat status;
        const ckptd_code code = folder_stat(&out->top, start, &status, error);
        if (code != CKPTD_OK) {
            return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
        }
        const bool is_folder = path[length] == '/';
        if (is_folder != (S_ISDIR(status.st_mode) != 0)) {
            return refuse(out, start, false, error);
        }
        if (!is_folder && !out->force) {
            return refuse(out, start, true, error);
        }
        length += is_folder;
    }
    return CKPTD_OK;
}

static ckptd_code check_free(const output *out, const folder_items *present, ckptd_error *error)
{
    for (size_t i = 0; i < present->count; i++) {
        const folder_item *item = &present->items[i];
        if (is_in_the_way(out, item->name) && (item->is_folder || !out->force)) {
            return refuse(out, item->name, !item->is_folder, error);
        }
    }
    for (size_t i = 0; i < out->expected.count; i++) {
        if (strchr(out->expected.items[i], '/') != NULL) {
            TRY(check_nested(out, out->expected.items[i], error));
        }
    }
    return CKPTD_OK;
}

/* Under the lock, any draft is that of an export which was killed. Where the filesystem cannot lock
 * a directory, drafts are left alone. */
static ckptd_code claim(const output *out, ckptd_error *error)
{
    int result = 0;
    SYS_RETRY(result, sys_flock(out->top.fd, LOCK_EX | LOCK_NB));
    if (result != 0 && errno == EWOULDBLOCK) {
        return error_set(error, CKPTD_ERR_LOCKED, "another export is writing %s", out->top.path);
    }
    folder_items present;
    TRY(folder_list(&out->top, &present, error));
    ckptd_code code = check_free(out, &present, error);
    for (size_t i = 0; result == 0 && code == CKPTD_OK && i < present.count; i++) {
        if (strncmp(present.items[i].name, DRAFT_PREFIX, strlen(DRAFT_PREFIX)) == 0) {
            code = folder_remove(&out->top, present.items[i].name, error);
        }
    }
    folder_items_free(&present);
    return code;
}

ckptd_code output_open(output *out, const char *path, const folder *checkpoint, ckptd_error *error)
{
    struct stat ours;
    struct stat theirs;
    TRY(folder_create(path, &out->top, error));
    TRY(folder_stat(&out->top, "", &ours, error));
    TRY(checkpoint->fd >= 0 ? folder_stat(checkpoint, "", &theirs, error)
                            : folder_stat_path(checkpoint->path, &theirs, error));
    if (ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "%s is the checkpoint itself: export to another folder", path);
    }
    TRY(claim(out, error));
    snprintf(out->draft_name, sizeof out->draft_name, DRAFT_PREFIX "%s", token_make().text);
    return folder_make_in(&out->top, out->draft_name, &out->draft, NULL, error);
}

ckptd_code output_write(const output *out, const char *name, const buffer *text, ckptd_error *error)
{
    if (text->failed) {
        return error_no_memory(error);
    }
    file created;
    TRY(file_create(&out->draft, name, false, &created, error));
    ckptd_code code = file_write(&created, text->data, text->size, 0, error);
    if (code == CKPTD_OK) {
        code = file_finish(&created, error);
    }
    file_close(&created);
    return code;
}

static ckptd_code remove_old(const output *out, const folder_items *present, bool entry_points,
                             ckptd_error *error)
{
    for (size_t i = 0; i < present->count; i++) {
        const char *name = present->items[i].name;
        if (is_in_the_way(out, name) && is_entry_point(out, name) == entry_points) {
            TRY(folder_remove(&out->top, name, error));
        }
    }
    return folder_sync(&out->top, error);
}

static ckptd_code move_file(const output *out, const char *path, ckptd_error *error)
{
    char from[2 * PATH_MAX];
    snprintf(from, sizeof from, "%s/%s", out->draft_name, path);
    return folder_rename(&out->top, from, path, error);
}

static ckptd_code move_nested(const output *out, const char *path, ckptd_error *error)
{
    folder parent;
    const char *name = NULL;
    TRY(tree_make_parents(&out->top, path, &parent, &name, error));
    ckptd_code code = CKPTD_OK;
    if (name[0] != '\0') {
        code = move_file(out, path, error);
    }
    if (code == CKPTD_OK) {
        code = folder_sync(&parent, error);
    }
    folder_close(&parent);
    return code;
}

static ckptd_code move_up(const output *out, const folder_items *written, bool entry_points,
                          ckptd_error *error)
{
    for (size_t i = 0; i < written->count; i++) {
        const char *name = written->items[i].name;
        if (!written->items[i].is_folder && is_entry_point(out, name) == entry_points) {
            TRY(move_file(out, name, error));
        }
    }
    return folder_sync(&out->top, error);
}

static ckptd_code replace(const output *out, const folder_items *present,
                          const folder_items *written, ckptd_error *error)
{
    TRY(check_free(out, present, error));
    TRY(remove_old(out, present, true, error));
    TRY(remove_old(out, present, false, error));
    for (size_t i = 0; i < out->expected.count; i++) {
        if (strchr(out->expected.items[i], '/') != NULL) {
            TRY(move_nested(out, out->expected.items[i], error));
        }
    }
    TRY(move_up(out, written, false, error));
    return move_up(out, written, true, error);
}

ckptd_code output_publish(const output *out, ckptd_error *error)
{
    folder_items present;
    folder_items written;
    TRY(folder_list(&out->top, &present, error));
    ckptd_code code = folder_list(&out->draft, &written, error);
    if (code == CKPTD_OK) {
        code = replace(out, &present, &written, error);
    }
    folder_items_free(&written);
    folder_items_free(&present);
    return code;
}

void output_close(output *out)
{
    folder_close(&out->draft);
    if (out->draft_name[0] != '\0') {
        ckptd_error ignored;
        folder_remove(&out->top, out->draft_name, &ignored);
        /* A child that was forked meanwhile shares the lock, so closing would not release it. */
        sys_flock(out->top.fd, LOCK_UN);
    }
    folder_close(&out->top);
    free((void *)out->expected.items);
}

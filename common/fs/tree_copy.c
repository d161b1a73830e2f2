#include "common/fs/tree_copy.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/hooks.h"
#include "common/util/size.h"

#define PIECE_BYTES (4 * MIB)

enum { MAX_DEPTH = 16 };

typedef struct copier {
    const ckptd_hooks *hooks;
    char *piece;
    uint64_t done_bytes;
} copier;

static ckptd_code copy_bytes(copier *self, const file *from, uint64_t size_bytes, file *to,
                             ckptd_error *error)
{
    for (uint64_t at = 0; at < size_bytes; at += PIECE_BYTES) {
        const size_t size = size_min(PIECE_BYTES, size_bytes - at);
        TRY(hooks_check(self->hooks, error));
        TRY(file_read(from, self->piece, size, at, error));
        TRY(file_write(to, self->piece, size, at, error));
        self->done_bytes += size;
        if (self->hooks->progress != NULL) {
            self->hooks->progress(self->hooks->user, self->done_bytes, 0);
        }
    }
    return file_finish(to, error);
}

static ckptd_code copy_file(copier *self, const folder *from, const char *name, const folder *to,
                            ckptd_error *error)
{
    struct stat status;
    if (folder_stat(to, name, &status, error) == CKPTD_OK) {
        return CKPTD_OK;
    }
    file original;
    file copy = FILE_CLOSED;
    uint64_t size_bytes = 0;
    TRY(file_open(from, name, &original, &size_bytes, error));
    ckptd_code code = file_create(to, name, false, &copy, error);
    if (code == CKPTD_OK) {
        code = copy_bytes(self, &original, size_bytes, &copy, error);
    }
    file_close(&copy);
    file_close(&original);
    return code;
}

static ckptd_code copy_link(const folder *from, const char *name, const folder *to,
                            ckptd_error *error)
{
    char target[PATH_MAX];
    TRY(folder_read_link(from, name, target, sizeof target, error));
    return folder_make_link(to, name, target, error);
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_DEPTH */
static ckptd_code copy_folder(copier *self, const folder *original, const folder *parent,
                              const char *name, int depth, ckptd_error *error)
{
    if (depth > MAX_DEPTH) {
        return error_set(error, CKPTD_ERR_LIMIT, "%s is over %d folders deep", original->path,
                         MAX_DEPTH);
    }
    folder copy;
    folder_items children;
    TRY(folder_make_in(parent, name, &copy, NULL, error));
    ckptd_code code = folder_list(original, &children, error);
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        const folder_item *child = &children.items[i];
        if (child->is_link) {
            code = copy_link(original, child->name, &copy, error);
        } else if (!child->is_folder) {
            code = copy_file(self, original, child->name, &copy, error);
        } else {
            folder inner;
            code = folder_open_in(original, child->name, &inner, error);
            if (code == CKPTD_OK) {
                code = copy_folder(self, &inner, &copy, child->name, depth + 1, error);
            }
            folder_close(&inner);
        }
    }
    if (code == CKPTD_OK) {
        code = folder_sync(&copy, error);
    }
    folder_items_free(&children);
    folder_close(&copy);
    return code;
}

ckptd_code tree_copy(const folder *original, const folder *parent, const char *name,
                     const ckptd_hooks *hooks, ckptd_error *error)
{
    copier self = {.hooks = hooks, .piece = malloc(PIECE_BYTES)};
    if (self.piece == NULL) {
        return error_no_memory(error);
    }
    const ckptd_code code = copy_folder(&self, original, parent, name, 0, error);
    free(self.piece);
    return code;
}

ckptd_code tree_copy_file(const folder *from, const char *name, const folder *to,
                          const ckptd_hooks *hooks, ckptd_error *error)
{
    copier self = {hooks, malloc(PIECE_BYTES), 0};
    if (self.piece == NULL) {
        return error_no_memory(error);
    }
    const ckptd_code code = copy_file(&self, from, name, to, error);
    free(self.piece);
    return code;
}

ckptd_code tree_move(const folder *parent, const char *from, const char *to, const char *draft,
                     const ckptd_hooks *hooks, ckptd_error *error)
{
    const ckptd_code code = folder_rename(parent, from, to, error);
    if (code != CKPTD_ERR_UNSUPPORTED) {
        return code;
    }
    folder original;
    TRY(folder_remove(parent, draft, error));
    TRY(folder_open_in(parent, from, &original, error));
    const ckptd_code copying = tree_copy(&original, parent, draft, hooks, error);
    folder_close(&original);
    if (copying != CKPTD_OK || folder_rename(parent, draft, to, error) != CKPTD_OK) {
        ckptd_error ignored;
        folder_remove(parent, draft, &ignored);
        return error_code(error);
    }
    TRY(folder_sync(parent, error));
    return folder_remove(parent, from, error);
}

ckptd_code tree_make_parents(const folder *root, const char *path, folder *parent,
                             const char **name, ckptd_error *error)
{
    TRY(folder_reopen(root, parent, error));
    for (const char *end = NULL; (end = strchr(path, '/')) != NULL; path = end + 1) {
        char level[NAME_MAX + 1];
        snprintf(level, sizeof level, "%.*s", (int)(end - path), path);
        folder inner;
        bool made = false;
        ckptd_code code = folder_make_in(parent, level, &inner, &made, error);
        if (code == CKPTD_OK && made) {
            code = folder_sync(parent, error);
        }
        folder_close(parent);
        if (code != CKPTD_OK) {
            folder_close(&inner);
            return code;
        }
        *parent = inner;
    }
    *name = path;
    return CKPTD_OK;
}

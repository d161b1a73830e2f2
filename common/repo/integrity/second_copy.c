#include "common/repo/integrity/second_copy.h"

#include <stdlib.h>
#include <string.h>

#include "common/fs/tree_copy.h"
#include "common/util/size.h"

#define PIECE_BYTES MIB

/* `pieces` has room for two. */
static bool have_same_bytes(const file *a, const file *b, uint64_t size_bytes, char *pieces,
                            const ckptd_hooks *hooks)
{
    ckptd_error ignored;
    for (uint64_t at = 0; at < size_bytes; at += PIECE_BYTES) {
        const size_t size = size_min(PIECE_BYTES, size_bytes - at);
        if (file_read(a, pieces, size, at, &ignored) != CKPTD_OK ||
            file_read(b, pieces + PIECE_BYTES, size, at, &ignored) != CKPTD_OK ||
            memcmp(pieces, pieces + PIECE_BYTES, size) != 0) {
            return false;
        }
        if (hooks->progress != NULL) {
            hooks->progress(hooks->user, at + size, 0);
        }
    }
    return true;
}

/* Only a pack that the save itself linked is worth comparing. */
static bool may_be_twins(const folder *original, const folder *earlier, const char *name,
                         struct stat *old)
{
    struct stat own;
    ckptd_error ignored;
    return folder_stat(original, name, &own, &ignored) == CKPTD_OK && own.st_nlink > 1 &&
           folder_stat(earlier, name, old, &ignored) == CKPTD_OK && old->st_ino != own.st_ino &&
           old->st_size == own.st_size && old->st_mode == own.st_mode && old->st_uid == own.st_uid;
}

/* Whatever keeps it from being linked leaves it to be copied. */
static ckptd_code link_if_twin(const folder *original, const folder *earlier, const char *name,
                               const folder *copy, char *pieces, const ckptd_hooks *hooks,
                               ckptd_error *error)
{
    struct stat old;
    file own = FILE_CLOSED;
    file twin = FILE_CLOSED;
    uint64_t size_bytes = 0;
    ckptd_error ignored;
    ckptd_code code = CKPTD_OK;
    if (may_be_twins(original, earlier, name, &old) &&
        file_open(original, name, &own, &size_bytes, &ignored) == CKPTD_OK &&
        file_open(earlier, name, &twin, &size_bytes, &ignored) == CKPTD_OK &&
        have_same_bytes(&own, &twin, size_bytes, pieces, hooks) &&
        folder_hard_link(earlier, name, copy, name) == 0) {
        if (file_is_stale(&old)) {
            file_touch(&twin);
        }
        code = file_finish(&twin, error);
    }
    file_close(&twin);
    file_close(&own);
    return code;
}

static ckptd_code link_twins(const folder *original, const folder *earlier, const folder *copy,
                             const ckptd_hooks *hooks, ckptd_error *error)
{
    folder_items children;
    TRY(folder_list(original, &children, error));
    char *pieces = malloc(2 * PIECE_BYTES);
    ckptd_code code = pieces != NULL ? CKPTD_OK : error_no_memory(error);
    for (size_t i = 0; code == CKPTD_OK && i < children.count; i++) {
        code = link_if_twin(original, earlier, children.items[i].name, copy, pieces, hooks, error);
    }
    free(pieces);
    folder_items_free(&children);
    return code;
}

ckptd_code second_copy_make(const folder *original, const folder *earlier, const folder *parent,
                            const char *name, const ckptd_hooks *hooks, ckptd_error *error)
{
    if (earlier->fd >= 0) {
        folder copy;
        TRY(folder_make_in(parent, name, &copy, NULL, error));
        const ckptd_code code = link_twins(original, earlier, &copy, hooks, error);
        folder_close(&copy);
        TRY(code);
    }
    return tree_copy(original, parent, name, hooks, error);
}

/* Each function is one system call on an open directory, or a short walk of them, with the path put
 * into its error. Interrupted calls are repeated.
 *
 * Three failures are none: making a directory that is there, removing what is not there, and a
 * rename that reports an error though it took place. No link is followed unless the header says so.
 */
#include "common/fs/folder.h"

#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/fs/sys.h"

enum { MAX_TREE_DEPTH = 16 };

static ckptd_code check_path(const char *path, ckptd_error *error)
{
    if (path == NULL || path[0] == '\0') {
        return error_set(error, CKPTD_ERR_INVALID, "the directory's path is empty");
    }
    if (strlen(path) >= PATH_MAX) {
        return error_errno(error, ENAMETOOLONG, "%.100s...", path);
    }
    /* One slash is enough, since path classes fold "s3://" into "s3:/". */
    const size_t scheme = strspn(path, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                       "0123456789+-.");
    if (scheme > 0 && strncmp(path + scheme, ":/", 2) == 0) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED,
                         "%s is a URL, and ckptd works only on POSIX filesystems: give a local or "
                         "mounted directory, and copy finished checkpoints from there",
                         path);
    }
    return CKPTD_OK;
}

void folder_adopt(int fd, const char *path, folder *opened)
{
    opened->fd = fd;
    opened->mode = 0777;
    snprintf(opened->path, sizeof opened->path, "%s", path);
    for (size_t end = strlen(opened->path); end > 1 && opened->path[end - 1] == '/'; end--) {
        opened->path[end - 1] = '\0';
    }
}

ckptd_code folder_open(const char *path, folder *opened, ckptd_error *error)
{
    opened->fd = -1;
    TRY(check_path(path, error));
    int fd = -1;
    SYS_RETRY(fd, sys_openat(AT_FDCWD, path, O_RDONLY | O_DIRECTORY, 0));
    if (fd < 0) {
        return error_errno(error, errno, "opening the directory %s", path);
    }
    folder_adopt(fd, path, opened);
    return CKPTD_OK;
}

ckptd_code folder_resolve_path(const char *path, char resolved[PATH_MAX], ckptd_error *error)
{
    int result = 0;
    SYS_RETRY(result, sys_realpath(path, resolved));
    if (result != 0) {
        return error_errno(error, errno, "resolving %s", path);
    }
    return CKPTD_OK;
}

ckptd_code folder_stat_path(const char *path, struct stat *status, ckptd_error *error)
{
    int result = 0;
    SYS_RETRY(result, sys_stat(path, status));
    if (result != 0) {
        return error_errno(error, errno, "%s", path);
    }
    return CKPTD_OK;
}

/* Makes each directory of the path that is missing, from the top down. */
static ckptd_code create_levels(const char *path, ckptd_error *error)
{
    const size_t length = strlen(path);
    for (size_t end = 1; end <= length; end++) {
        if ((end < length && path[end] != '/') || path[end - 1] == '/') {
            continue;
        }
        char level[PATH_MAX];
        snprintf(level, sizeof level, "%.*s", (int)end, path);
        int result = 0;
        SYS_RETRY(result, sys_mkdirat(AT_FDCWD, level, 0777));
        const int number = errno;
        struct stat status;
        if (result != 0 && number != EEXIST && sys_statat(AT_FDCWD, level, &status) != 0) {
            return error_errno(error, number, "creating the directory %s", level);
        }
    }
    return CKPTD_OK;
}

/* Syncs each directory above, up to the top of the filesystem. Whoever made them, be it mkdir(1) or
 * a job that was killed while it opened its run, may not have. */
static ckptd_code sync_ancestors(const folder *start, ckptd_error *error)
{
    struct stat below;
    TRY(folder_stat(start, "", &below, error));
    char path[PATH_MAX] = "..";
    for (size_t used = strlen(path); used + sizeof "/.." <= sizeof path;) {
        struct stat status;
        TRY(folder_stat(start, path, &status, error));
        if (status.st_dev != below.st_dev || status.st_ino == below.st_ino) {
            break;
        }
        folder above;
        TRY(folder_open_in(start, path, &above, error));
        const ckptd_code code = folder_sync(&above, error);
        folder_close(&above);
        TRY(code);
        below = status;
        used += (size_t)snprintf(path + used, sizeof path - used, "/..");
    }
    return CKPTD_OK;
}

ckptd_code folder_create(const char *path, folder *opened, ckptd_error *error)
{
    ckptd_code code = folder_open(path, opened, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        TRY(create_levels(path, error));
        code = folder_open(path, opened, error);
    }
    TRY(code);
    code = sync_ancestors(opened, error);
    /* A directory that may not be read cannot be synced. */
    if (code != CKPTD_OK && code != CKPTD_ERR_DENIED) {
        folder_close(opened);
        return code;
    }
    return CKPTD_OK;
}

static ckptd_code open_below(const folder *parent, const char *name, int flags, folder *opened,
                             ckptd_error *error)
{
    SYS_RETRY(opened->fd, sys_openat(parent->fd, name, O_RDONLY | O_DIRECTORY | flags, 0));
    if (opened->fd < 0) {
        return error_errno(error, errno, "opening the directory %s/%s", parent->path, name);
    }
    opened->mode = parent->mode;
    snprintf(opened->path, sizeof opened->path, "%.*s/%.*s", PATH_MAX - NAME_MAX - 2, parent->path,
             NAME_MAX, name);
    return CKPTD_OK;
}

ckptd_code folder_open_in(const folder *parent, const char *name, folder *opened,
                          ckptd_error *error)
{
    return open_below(parent, name, O_NOFOLLOW, opened, error);
}

ckptd_code folder_reopen(const folder *original, folder *copy, ckptd_error *error)
{
    TRY(folder_open_in(original, ".", copy, error));
    memcpy(copy->path, original->path, sizeof copy->path);
    return CKPTD_OK;
}

ckptd_code folder_follow(const folder *parent, const char *name, folder *opened, ckptd_error *error)
{
    return open_below(parent, name, 0, opened, error);
}

ckptd_code folder_make_in(const folder *parent, const char *name, folder *opened, bool *made,
                          ckptd_error *error)
{
    opened->fd = -1;
    int result = 0;
    SYS_RETRY(result, sys_mkdirat(parent->fd, name, parent->mode));
    if (result != 0 && errno != EEXIST) {
        return error_errno(error, errno, "creating the directory %s/%s", parent->path, name);
    }
    if (made != NULL) {
        *made = result == 0;
    }
    return folder_open_in(parent, name, opened, error);
}

void folder_close(folder *opened)
{
    if (opened->fd >= 0) {
        sys_close(opened->fd);
        opened->fd = -1;
    }
}

ckptd_code folder_stat(const folder *parent, const char *name, struct stat *status,
                       ckptd_error *error)
{
    int result = 0;
    SYS_RETRY(result, sys_statat(parent->fd, name, status));
    if (result != 0) {
        return error_errno(error, errno, "%s/%s", parent->path, name);
    }
    return CKPTD_OK;
}

ckptd_code folder_free_bytes(const folder *opened, uint64_t *free_bytes, ckptd_error *error)
{
    struct statvfs status;
    int result = 0;
    SYS_RETRY(result, sys_fstatvfs(opened->fd, &status));
    if (result != 0) {
        return error_errno(error, errno, "asking for the free space in %s", opened->path);
    }
    *free_bytes = (uint64_t)status.f_bavail * status.f_frsize;
    return CKPTD_OK;
}

static ckptd_code add_item(const folder *parent, const struct dirent64 *entry, folder_items *list,
                           ckptd_error *error)
{
    if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) {
        return CKPTD_OK;
    }
    folder_item item = {arena_strdup(&list->names, entry->d_name), entry->d_ino,
                        entry->d_type == DT_DIR, entry->d_type == DT_LNK};
    if (entry->d_type == DT_UNKNOWN) {
        struct stat status;
        const ckptd_code code = folder_stat(parent, entry->d_name, &status, error);
        if (code == CKPTD_ERR_NOT_FOUND) {
            return CKPTD_OK;
        }
        TRY(code);
        item.is_folder = S_ISDIR(status.st_mode);
        item.is_link = S_ISLNK(status.st_mode);
    }
    if (item.name == NULL || !array_push(list, item)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static ckptd_code read_items(const folder *parent, int fd, folder_items *list, ckptd_error *error)
{
    struct dirent64 entries[128];
    for (;;) {
        ssize_t size = 0;
        SYS_RETRY(size, sys_getdents(fd, entries, sizeof entries));
        if (size < 0) {
            return error_errno(error, errno, "listing %s", parent->path);
        }
        if (size == 0) {
            return CKPTD_OK;
        }
        for (ssize_t at = 0; at < size;) {
            const struct dirent64 *entry = (const void *)((const char *)entries + at);
            TRY(add_item(parent, entry, list, error));
            at += entry->d_reclen;
        }
    }
}

ckptd_code folder_list(const folder *parent, folder_items *list, ckptd_error *error)
{
    *list = (folder_items){0};
    /* A descriptor of its own, because another process may share the folder's position. */
    int fd = -1;
    SYS_RETRY(fd, sys_openat(parent->fd, ".", O_RDONLY | O_DIRECTORY, 0));
    if (fd < 0) {
        return error_errno(error, errno, "listing %s", parent->path);
    }
    const ckptd_code code = read_items(parent, fd, list, error);
    sys_close(fd);
    if (code != CKPTD_OK) {
        folder_items_free(list);
    }
    return code;
}

void folder_items_free(folder_items *list)
{
    free(list->items);
    arena_free(&list->names);
    *list = (folder_items){0};
}

ckptd_code folder_sync(const folder *parent, ckptd_error *error)
{
    /* EINVAL is a filesystem that has no way to sync a directory, and so needs none. */
    int result = 0;
    SYS_RETRY(result, sys_fsync(parent->fd));
    if (result != 0 && errno != EINVAL) {
        return error_errno(error, errno, "syncing the directory %s", parent->path);
    }
    return CKPTD_OK;
}

ckptd_code folder_rename(const folder *parent, const char *from, const char *to, ckptd_error *error)
{
    struct stat before;
    TRY(folder_stat(parent, from, &before, error));
    int result = 0;
    SYS_RETRY(result, sys_renameat(parent->fd, from, parent->fd, to));
    if (result == 0) {
        return CKPTD_OK;
    }
    /* NFS can report a failure after doing the rename, when its reply was lost. */
    const int number = errno;
    struct stat after;
    if (sys_statat(parent->fd, to, &after) == 0 && after.st_ino == before.st_ino) {
        return CKPTD_OK;
    }
    error_format_errno(error, number, "renaming %s/%s to %s", parent->path, from, to);
    if (number == EINVAL || number == EILSEQ || number == ENAMETOOLONG) {
        error->code = CKPTD_ERR_INVALID;
    }
    return error_code(error);
}

ckptd_code folder_make_link(const folder *parent, const char *name, const char *target,
                            ckptd_error *error)
{
    int result = 0;
    SYS_RETRY(result, sys_symlinkat(target, parent->fd, name));
    if (result != 0) {
        return error_errno(error, errno, "making the link %s/%s", parent->path, name);
    }
    return CKPTD_OK;
}

int folder_hard_link(const folder *from, const char *name, const folder *to, const char *new_name)
{
    int result = 0;
    SYS_RETRY(result, sys_linkat(from->fd, name, to->fd, new_name));
    return result == 0 ? 0 : errno;
}

bool folder_lacks_hard_links(int number)
{
    return number == EPERM || number == EXDEV || number == EOPNOTSUPP || number == ENOSYS;
}

ckptd_code folder_read_link(const folder *parent, const char *name, char *target, size_t room,
                            ckptd_error *error)
{
    assert(room > 0);
    ssize_t size = 0;
    SYS_RETRY(size, sys_readlinkat(parent->fd, name, target, room - 1));
    target[size < 0 ? 0 : size] = '\0';
    if (size < 0 && errno != EINVAL) {
        return error_errno(error, errno, "reading the link %s/%s", parent->path, name);
    }
    return CKPTD_OK;
}

static ckptd_code unlink_item(const folder *parent, const char *name, int flags, ckptd_error *error)
{
    int result = 0;
    SYS_RETRY(result, sys_unlinkat(parent->fd, name, flags));
    if (result != 0 && errno != ENOENT) {
        return error_errno(error, errno, "removing %s/%s", parent->path, name);
    }
    return CKPTD_OK;
}

static ckptd_code unless_absent(ckptd_code code)
{
    return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_TREE_DEPTH */
static ckptd_code remove_tree(const folder *parent, const char *name, int depth, ckptd_error *error)
{
    if (depth > MAX_TREE_DEPTH) {
        return error_errno(error, ELOOP, "removing %s/%s", parent->path, name);
    }
    folder inner;
    folder_items list;
    TRY(folder_open_in(parent, name, &inner, error));
    ckptd_code code = folder_list(&inner, &list, error);
    for (size_t i = 0; code == CKPTD_OK && i < list.count; i++) {
        const folder_item *item = &list.items[i];
        if (item->is_folder) {
            code = unless_absent(remove_tree(&inner, item->name, depth + 1, error));
        } else {
            code = unlink_item(&inner, item->name, 0, error);
        }
    }
    folder_items_free(&list);
    folder_close(&inner);
    TRY(code);
    return unlink_item(parent, name, AT_REMOVEDIR, error);
}

bool folder_remove_empty(const folder *parent, const char *name)
{
    ckptd_error ignored;
    return unlink_item(parent, name, AT_REMOVEDIR, &ignored) == CKPTD_OK;
}

ckptd_code folder_remove(const folder *parent, const char *name, ckptd_error *error)
{
    assert(name[0] != '\0');
    struct stat status;
    const ckptd_code code = folder_stat(parent, name, &status, error);
    if (code != CKPTD_OK) {
        return unless_absent(code);
    }
    if (S_ISDIR(status.st_mode)) {
        return unless_absent(remove_tree(parent, name, 0, error));
    }
    return unlink_item(parent, name, 0, error);
}

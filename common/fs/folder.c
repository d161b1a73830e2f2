/* Each function is one system call on an open directory, or a short walk of them, with the path put
 * into its error. Interrupted calls are repeated.
 *
 * Three failures are none: making a directory that is there, removing what is not there, and a
 * rename that reports an error though it took place. No link is followed unless the header says so.
 *
 * Another node may have changed any name, and NFS and FUSE answer from a cache for up to a minute.
 * So whatever looks a name up first has the directories on its way refreshed. */
#include "common/fs/folder.h"

#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/fs/sys.h"
#include "common/util/clock.h"

enum { MAX_TREE_DEPTH = 16 };

/* For a directory that is there, while a cache that cannot be refreshed says otherwise. */
enum { APPEAR_TIMEOUT_MS = 10000, APPEAR_POLL_MS = 20 };

/* What libfuse lists for an entry of which it was told only the name. */
#define UNKNOWN_INODE UINT64_C(0xffffffff)

static void refresh_levels(int fd, const char *path)
{
    if (path[0] != '/' && path[0] != '\0') {
        sys_refresh(fd, "");
    }
    for (const char *slash = path; (slash = strchr(slash, '/')) != NULL; slash++) {
        char level[PATH_MAX];
        snprintf(level, sizeof level, "%.*s", (int)(slash - path + 1), path);
        sys_refresh(fd, level);
    }
}

void folder_refresh(const folder *parent, const char *path)
{
    refresh_levels(parent->fd, path);
}

/* Refreshes the last name too. False, with errno set, if it has gone: FUSE finds that out here, and
 * would then still answer from its cache. */
static bool refresh_name(int fd, const char *path)
{
    refresh_levels(fd, path);
    return sys_refresh(fd, path) == 0 || errno != ENOENT;
}

static int stat_afresh(int fd, const char *path, struct stat *status)
{
    int result = -1;
    if (refresh_name(fd, path)) {
        SYS_RETRY(result, sys_statat(fd, path, status));
    }
    return result;
}

static int open_afresh(int fd, const char *path, int flags)
{
    int opened = -1;
    if (refresh_name(fd, path)) {
        SYS_RETRY(opened, sys_openat(fd, path, O_RDONLY | O_DIRECTORY | flags, 0));
    }
    return opened;
}

/* After mkdir has found a directory that open did not: whether to try both again. */
static bool may_yet_appear(uint64_t began_ms)
{
    clock_sleep_ms(APPEAR_POLL_MS);
    return clock_ms() - began_ms < APPEAR_TIMEOUT_MS;
}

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
    const int fd = open_afresh(AT_FDCWD, path, 0);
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
    int result = -1;
    if (refresh_name(AT_FDCWD, path)) {
        SYS_RETRY(result, sys_stat(path, status));
    }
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

/* Whether the path leads through a link whose target is missing. */
static bool has_broken_link(const char *path)
{
    for (size_t end = strlen(path); end > 0; end--) {
        char level[PATH_MAX];
        struct stat status;
        snprintf(level, sizeof level, "%.*s", (int)end, path);
        if ((path[end] == '/' || path[end] == '\0') && sys_statat(AT_FDCWD, level, &status) == 0) {
            return S_ISLNK(status.st_mode) && sys_stat(level, &status) != 0;
        }
    }
    return false;
}

ckptd_code folder_create(const char *path, folder *opened, ckptd_error *error)
{
    ckptd_code code = folder_open(path, opened, error);
    for (const uint64_t began_ms = clock_ms(); code == CKPTD_ERR_NOT_FOUND;) {
        TRY(create_levels(path, error));
        code = folder_open(path, opened, error);
        if (code == CKPTD_ERR_NOT_FOUND && (has_broken_link(path) || !may_yet_appear(began_ms))) {
            break;
        }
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
    opened->fd = open_afresh(parent->fd, name, flags);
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
    for (const uint64_t began_ms = clock_ms();;) {
        int result = 0;
        folder_refresh(parent, name);
        SYS_RETRY(result, sys_mkdirat(parent->fd, name, parent->mode));
        if (result != 0 && errno != EEXIST) {
            return error_errno(error, errno, "creating the directory %s/%s", parent->path, name);
        }
        if (made != NULL) {
            *made = result == 0;
        }
        const ckptd_code code = folder_open_in(parent, name, opened, error);
        if (code != CKPTD_ERR_NOT_FOUND || result == 0 || !may_yet_appear(began_ms)) {
            return code;
        }
    }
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
    if (stat_afresh(parent->fd, name, status) != 0) {
        return error_errno(error, errno, "%s/%s", parent->path, name);
    }
    return CKPTD_OK;
}

bool folder_is_gone(const folder *parent, const char *name)
{
    folder opened;
    folder_items list = {0};
    ckptd_error ignored;
    ckptd_code code = folder_follow(parent, name, &opened, &ignored);
    if (code == CKPTD_OK) {
        code = folder_list(&opened, &list, &ignored);
    }
    folder_items_free(&list);
    folder_close(&opened);
    return code == CKPTD_ERR_NOT_FOUND;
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

/* sshfs remembers a listing in its own process, and then gives names alone. */
static bool is_remembered(const struct dirent64 *entries, ssize_t size)
{
    for (ssize_t at = 0; at < size;) {
        const struct dirent64 *entry = (const void *)((const char *)entries + at);
        if (entry->d_type != DT_UNKNOWN || entry->d_ino != UNKNOWN_INODE) {
            return false;
        }
        at += entry->d_reclen;
    }
    return size > 0;
}

/* Unless `is_stale` is NULL, a remembered listing only sets that. */
static ckptd_code read_items(const folder *parent, int fd, folder_items *list, bool *is_stale,
                             ckptd_error *error)
{
    struct dirent64 entries[128];
    for (bool is_first = true;; is_first = false) {
        ssize_t size = 0;
        SYS_RETRY(size, sys_getdents(fd, entries, sizeof entries));
        if (size < 0) {
            return error_errno(error, errno, "listing %s", parent->path);
        }
        if (is_first && is_stale != NULL && is_remembered(entries, size)) {
            *is_stale = true;
            return CKPTD_OK;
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

static ckptd_code list_once(const folder *parent, folder_items *list, bool *is_stale,
                            ckptd_error *error)
{
    /* A descriptor of its own, because another process may share the folder's position. */
    const int fd = open_afresh(parent->fd, ".", 0);
    if (fd < 0) {
        return error_errno(error, errno, "listing %s", parent->path);
    }
    const ckptd_code code = read_items(parent, fd, list, is_stale, error);
    sys_close(fd);
    if (code != CKPTD_OK) {
        folder_items_free(list);
    }
    return code;
}

ckptd_code folder_list(const folder *parent, folder_items *list, ckptd_error *error)
{
    *list = (folder_items){0};
    bool is_stale = false;
    TRY(list_once(parent, list, &is_stale, error));
    if (!is_stale) {
        return CKPTD_OK;
    }
    /* Only a change that is made from this node has sshfs forget. */
    if (sys_touch(parent->fd) != 0 && errno == ENOENT) {
        return error_errno(error, errno, "listing %s", parent->path);
    }
    return list_once(parent, list, NULL, error);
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
    folder_refresh(parent, to);
    int result = 0;
    SYS_RETRY(result, sys_renameat(parent->fd, from, parent->fd, to));
    if (result == 0) {
        return CKPTD_OK;
    }
    /* NFS can report a failure after doing the rename, when its reply was lost. */
    const int number = errno;
    struct stat after;
    if (stat_afresh(parent->fd, to, &after) == 0 && after.st_ino == before.st_ino) {
        return CKPTD_OK;
    }
    error_format_errno(error, number, "renaming %s/%s to %s", parent->path, from, to);
    if (number == EINVAL || number == EILSEQ || number == ENAMETOOLONG) {
        error->code = CKPTD_ERR_INVALID;
    }
    /* EXDEV is an overlay's answer for its lower layer, and EMFILE that of gcsfuse. */
    if (number == EXDEV || number == EOPNOTSUPP || number == ENOSYS || number == EMFILE) {
        error->code = CKPTD_ERR_UNSUPPORTED;
    }
    return error_code(error);
}

ckptd_code folder_make_link(const folder *parent, const char *name, const char *target,
                            ckptd_error *error)
{
    int result = 0;
    SYS_RETRY(result, sys_symlinkat(target, parent->fd, name));
    if (result == 0) {
        return CKPTD_OK;
    }
    const int number = errno;
    error_format_errno(error, number, "making the link %s/%s", parent->path, name);
    if (number == EPERM || number == EOPNOTSUPP || number == ENOSYS) {
        error->code = CKPTD_ERR_UNSUPPORTED;
    }
    return error_code(error);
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
    ssize_t size = -1;
    if (refresh_name(parent->fd, name)) {
        SYS_RETRY(size, sys_readlinkat(parent->fd, name, target, room - 1));
    }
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

/* What NFS and libfuse call a removed file for as long as it is open on this node. */
static bool is_stand_in(const char *name)
{
    return strncmp(name, ".nfs", strlen(".nfs")) == 0 ||
           strncmp(name, ".fuse_hidden", strlen(".fuse_hidden")) == 0;
}

static bool has_stand_in(const folder *parent)
{
    folder_items list;
    ckptd_error ignored;
    bool found = false;
    if (folder_list(parent, &list, &ignored) == CKPTD_OK) {
        for (size_t i = 0; i < list.count; i++) {
            found |= is_stand_in(list.items[i].name);
        }
        folder_items_free(&list);
    }
    return found;
}

/* Sets *is_held if a directory has to stay, for a file that is still open. */
/* NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_TREE_DEPTH */
static ckptd_code remove_tree(const folder *parent, const char *name, int depth, bool *is_held,
                              ckptd_error *error)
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
            code = unless_absent(remove_tree(&inner, item->name, depth + 1, is_held, error));
        } else {
            code = unlink_item(&inner, item->name, 0, error);
        }
        if (is_stand_in(item->name)) {
            code = CKPTD_OK;
        }
    }
    folder_items_free(&list);
    folder_close(&inner);
    TRY(code);
    code = unlink_item(parent, name, AT_REMOVEDIR, error);
    ckptd_error ignored;
    if (code != CKPTD_OK && folder_open_in(parent, name, &inner, &ignored) == CKPTD_OK) {
        *is_held |= has_stand_in(&inner);
        folder_close(&inner);
    }
    /* Its reader may also have closed it just now. */
    if (code == CKPTD_OK || *is_held || folder_remove_empty(parent, name)) {
        return CKPTD_OK;
    }
    return code;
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
        bool is_held = false;
        return unless_absent(remove_tree(parent, name, 0, &is_held, error));
    }
    return unlink_item(parent, name, 0, error);
}

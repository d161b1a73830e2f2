/* Stands between the product and common/fs/sys.c: injects faults, and traces what is done. */
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/fs/sys.h"
#include "tests/crash/inject.h"

static ino_t inode_at(int fd, const char *path)
{
    struct stat status;
    return fstatat(fd, path, &status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) == 0 ? status.st_ino : 0;
}

/* The newest, since inode numbers are used again. */
static int node_at(int fd, const char *path)
{
    const ino_t inode = inode_at(fd, path);
    int node = inode == 0 ? NO_NODE : shared->log.node_count - 1;
    while (node > NO_NODE && shared->log.inodes[node] != inode) {
        node--;
    }
    return node;
}

/* An event about the entry at `path`, as it is before the call. */
static event about(event_kind kind, int fd, const char *path)
{
    if (!shared->tracing) {
        return (event){.node = NO_NODE};
    }
    const char *slash = strrchr(path, '/');
    char above[PATH_MAX];
    snprintf(above, sizeof above, "%.*s", slash == NULL ? 0 : (int)(slash - path), path);
    event made = {kind, own_side, node_at(fd, path), node_at(fd, above), .from = NO_NODE};
    snprintf(made.name, sizeof made.name, "%s", slash == NULL ? path : slash + 1);
    return made;
}

static bool begin(void)
{
    const bool tracing = shared->tracing;
    if (tracing) {
        control_lock();
    }
    return tracing;
}

static void append(event done, const void *data)
{
    trace *log = &shared->log;
    assert(log->count < MAX_EVENTS);
    if (data != NULL) {
        assert(log->data_bytes + done.size_bytes <= sizeof log->data);
        done.data_at = log->data_bytes;
        memcpy(log->data + done.data_at, data, done.size_bytes);
        log->data_bytes += done.size_bytes;
    }
    log->events[log->count++] = done;
}

static void end(bool tracing, bool succeeded, event done, const void *data)
{
    if (tracing) {
        if (succeeded && done.node != NO_NODE) {
            append(done, data);
        }
        control_unlock();
    }
}

static void end_creation(bool tracing, bool succeeded, event done, int fd, const char *path,
                         const char *target)
{
    trace *log = &shared->log;
    const bool is_new = tracing && succeeded && done.folder != NO_NODE;
    if (is_new) {
        assert(log->node_count < MAX_NODES);
        done.node = log->node_count++;
        done.size_bytes = strlen(target);
        log->inodes[done.node] = inode_at(fd, path);
    }
    end(tracing, is_new, done, target);
}

WRAP(int, sys_openat, int folder_fd, const char *name, int flags, mode_t mode)
{
    const bool creates = (flags & O_CREAT) != 0 && inode_at(folder_fd, name) == 0;
    if (inject(creates ? CALL_GROWS : CALL_OTHER, folder_fd)) {
        return -1;
    }
    if (!creates) {
        return __real_sys_openat(folder_fd, name, flags, mode);
    }
    const bool tracing = begin();
    const event done = about(EVENT_FILE, folder_fd, name);
    const int fd = __real_sys_openat(folder_fd, name, flags, mode);
    end_creation(tracing, fd >= 0, done, folder_fd, name, "");
    return fd;
}

WRAP(int, sys_mkdirat, int folder_fd, const char *name, mode_t mode)
{
    if (inject(CALL_GROWS, folder_fd)) {
        return -1;
    }
    const bool tracing = begin();
    const event done = about(EVENT_FOLDER, folder_fd, name);
    const int result = __real_sys_mkdirat(folder_fd, name, mode);
    end_creation(tracing, result == 0, done, folder_fd, name, "");
    return result;
}

WRAP(int, sys_symlinkat, const char *target, int folder_fd, const char *name)
{
    if (inject(CALL_GROWS, folder_fd)) {
        return -1;
    }
    const bool tracing = begin();
    const event done = about(EVENT_LINK, folder_fd, name);
    const int result = __real_sys_symlinkat(target, folder_fd, name);
    end_creation(tracing, result == 0, done, folder_fd, name, target);
    return result;
}

/* The inode stays its origin's, so that a write or a sync by either name reaches both. */
WRAP(int, sys_linkat, int from_fd, const char *from, int to_fd, const char *to)
{
    if (inject(CALL_GROWS, to_fd)) {
        return -1;
    }
    const bool tracing = begin();
    event done = about(EVENT_SHARE, to_fd, to);
    done.origin = about(EVENT_SHARE, from_fd, from).node;
    const int result = __real_sys_linkat(from_fd, from, to_fd, to);
    end_creation(tracing, result == 0, done, -1, "", "");
    return result;
}

WRAP(int, sys_renameat, int from_fd, const char *from, int to_fd, const char *to)
{
    if (inject(CALL_GROWS, from_fd)) {
        return -1;
    }
    const bool tracing = begin();
    const event source = about(EVENT_RENAME, from_fd, from);
    event done = about(EVENT_RENAME, to_fd, to);
    done.node = source.node;
    done.from = source.folder;
    const int result = __real_sys_renameat(from_fd, from, to_fd, to);
    end(tracing, result == 0, done, NULL);
    return result;
}

WRAP(int, sys_unlinkat, int folder_fd, const char *name, int flags)
{
    if (inject(CALL_OTHER, folder_fd)) {
        return -1;
    }
    const bool tracing = begin();
    const event done = about(EVENT_UNLINK, folder_fd, name);
    const int result = __real_sys_unlinkat(folder_fd, name, flags);
    end(tracing, result == 0, done, NULL);
    return result;
}

WRAP(ssize_t, sys_pwrite, int fd, const void *data, size_t size, off_t offset)
{
    if (inject(CALL_GROWS, fd)) {
        return -1;
    }
    const bool tracing = begin();
    event done = about(EVENT_WRITE, fd, "");
    const ssize_t put = __real_sys_pwrite(fd, data, inject_length(size), offset);
    done.offset = (size_t)offset;
    done.size_bytes = (size_t)put;
    end(tracing, put > 0, done, data);
    return put;
}

static int resize(int (*call)(int, off_t), int fd, off_t size)
{
    const bool tracing = begin();
    event done = about(EVENT_RESIZE, fd, "");
    done.size_bytes = (size_t)size;
    const int result = call(fd, size);
    end(tracing, result == 0, done, NULL);
    return result;
}

WRAP(int, sys_ftruncate, int fd, off_t size)
{
    return inject(CALL_GROWS, fd) ? -1 : resize(__real_sys_ftruncate, fd, size);
}

WRAP(int, sys_fallocate, int fd, off_t size)
{
    return inject(CALL_GROWS, fd) ? -1 : resize(__real_sys_fallocate, fd, size);
}

/* As when the kernel gives up on dirty pages: the file keeps its size, and reads as zeros. */
static void lose_data(int fd)
{
    const int number = errno;
    struct stat status;
    if (number != EINTR && fstat(fd, &status) == 0 && S_ISREG(status.st_mode)) {
        resize(__real_sys_ftruncate, fd, 0);
        resize(__real_sys_ftruncate, fd, status.st_size);
    }
    errno = number;
}

WRAP(int, sys_fsync, int fd)
{
    if (inject(CALL_SYNC, fd)) {
        lose_data(fd);
        return -1;
    }
    const bool tracing = begin();
    const event done = about(EVENT_SYNC, fd, "");
    const int result = __real_sys_fsync(fd);
    end(tracing, result == 0, done, NULL);
    return result;
}

/* A close that fails has still closed. */
WRAP(int, sys_close, int fd)
{
    const bool was_written = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY;
    const bool fails = inject(was_written ? CALL_GROWS : CALL_OTHER, fd);
    const int result = __real_sys_close(fd);
    return fails ? -1 : result;
}

WRAP(ssize_t, sys_pread, int fd, void *data, size_t size, off_t offset)
{
    return inject(CALL_OTHER, fd) ? -1 : __real_sys_pread(fd, data, inject_length(size), offset);
}

WRAP(int, sys_flock, int fd, int operation)
{
    return inject(CALL_OTHER, fd) ? -1 : __real_sys_flock(fd, operation);
}

WRAP(int, sys_statat, int folder_fd, const char *name, struct stat *status)
{
    return inject(CALL_OTHER, folder_fd) ? -1 : __real_sys_statat(folder_fd, name, status);
}

/* It only empties caches, and no caller acts on its failure unless the name has gone. */
WRAP(int, sys_refresh, int folder_fd, const char *name)
{
    return __real_sys_refresh(folder_fd, name);
}

WRAP(ssize_t, sys_getdents, int fd, void *entries, size_t size)
{
    return inject(CALL_OTHER, fd) ? -1 : __real_sys_getdents(fd, entries, size);
}

WRAP(ssize_t, sys_readlinkat, int folder_fd, const char *name, char *target, size_t size)
{
    return inject(CALL_OTHER, folder_fd) ? -1
                                         : __real_sys_readlinkat(folder_fd, name, target, size);
}

WRAP(int, sys_touch, int fd)
{
    return inject(CALL_OTHER, fd) ? -1 : __real_sys_touch(fd);
}

WRAP(int, sys_set_direct, int fd, bool direct)
{
    return inject(CALL_OTHER, fd) ? -1 : __real_sys_set_direct(fd, direct);
}

WRAP(int, sys_drop_cache, int fd)
{
    return inject(CALL_OTHER, fd) ? -1 : __real_sys_drop_cache(fd);
}

WRAP(int, sys_stat, const char *path, struct stat *status)
{
    return inject(CALL_OTHER, -1) ? -1 : __real_sys_stat(path, status);
}

WRAP(int, sys_realpath, const char *path, char resolved[PATH_MAX])
{
    return inject(CALL_OTHER, -1) ? -1 : __real_sys_realpath(path, resolved);
}

WRAP(int, sys_fstatvfs, int fd, struct statvfs *status)
{
    return inject(CALL_OTHER, fd) ? -1 : __real_sys_fstatvfs(fd, status);
}

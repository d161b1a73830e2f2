#include "common/fs/sys.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

int sys_openat(int folder_fd, const char *name, int flags, mode_t mode)
{
    return openat(folder_fd, name, flags | O_CLOEXEC, mode);
}

int sys_close(int fd)
{
    return close(fd);
}

ssize_t sys_pread(int fd, void *data, size_t size, off_t offset)
{
    return pread(fd, data, size, offset);
}

ssize_t sys_pwrite(int fd, const void *data, size_t size, off_t offset)
{
    return pwrite(fd, data, size, offset);
}

int sys_fallocate(int fd, off_t size)
{
    return fallocate(fd, 0, 0, size);
}

int sys_ftruncate(int fd, off_t size)
{
    return ftruncate(fd, size);
}

int sys_fsync(int fd)
{
    return fsync(fd);
}

int sys_touch(int fd)
{
    return futimens(fd, NULL);
}

int sys_set_direct(int fd, bool direct)
{
    const int flags = fcntl(fd, F_GETFL);
    if (flags < 0) {
        return -1;
    }
    return fcntl(fd, F_SETFL, direct ? flags | O_DIRECT : flags & ~O_DIRECT);
}

int sys_drop_cache(int fd)
{
    errno = posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    return errno == 0 ? 0 : -1;
}

int sys_flock(int fd, int operation)
{
    return flock(fd, operation);
}

int sys_statat(int folder_fd, const char *name, struct stat *status)
{
    return fstatat(folder_fd, name, status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH);
}

/* sshfs remembers a link's target in its own process, until the link is changed from this node. So
 * the link gets a new time of access, as from being read. */
static void refresh_fuse_link(int folder_fd, const char *name)
{
    const int fd = openat(folder_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0) {
        return;
    }
    struct statfs filesystem;
    if (fstatfs(fd, &filesystem) == 0 && filesystem.f_type == FUSE_SUPER_MAGIC) {
        const struct timespec times[] = {{.tv_nsec = UTIME_NOW}, {.tv_nsec = UTIME_OMIT}};
        utimensat(folder_fd, name, times, AT_SYMLINK_NOFOLLOW);
    }
    close(fd);
}

int sys_refresh(int folder_fd, const char *name)
{
    struct statx status;
    const int flags = AT_STATX_FORCE_SYNC | AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH;
    if (statx(folder_fd, name, flags, STATX_BASIC_STATS, &status) != 0) {
        return -1;
    }
    if (S_ISLNK(status.stx_mode) && status.stx_dev_major == 0) {
        refresh_fuse_link(folder_fd, name);
    }
    return 0;
}

int sys_stat(const char *path, struct stat *status)
{
    return stat(path, status);
}

int sys_realpath(const char *path, char resolved[PATH_MAX])
{
    return realpath(path, resolved) != NULL ? 0 : -1;
}

int sys_fstatvfs(int fd, struct statvfs *status)
{
    return fstatvfs(fd, status);
}

ssize_t sys_getdents(int fd, void *entries, size_t size)
{
    return syscall(SYS_getdents64, fd, entries, size);
}

int sys_mkdirat(int folder_fd, const char *name, mode_t mode)
{
    return mkdirat(folder_fd, name, mode);
}

int sys_renameat(int from_fd, const char *from, int to_fd, const char *to)
{
    return renameat(from_fd, from, to_fd, to);
}

int sys_linkat(int from_fd, const char *from, int to_fd, const char *to)
{
    return linkat(from_fd, from, to_fd, to, 0);
}

int sys_symlinkat(const char *target, int folder_fd, const char *name)
{
    return symlinkat(target, folder_fd, name);
}

ssize_t sys_readlinkat(int folder_fd, const char *name, char *target, size_t size)
{
    return readlinkat(folder_fd, name, target, size);
}

int sys_unlinkat(int folder_fd, const char *name, int flags)
{
    return unlinkat(folder_fd, name, flags);
}

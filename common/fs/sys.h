/* Every system call that the library and the daemon make on a run, a checkpoint or an export, with
 * libc's conventions. Nothing else is in sys.c, so that the fault tests can wrap each one when they
 * link. tests/crash/guards/check_seam.cmake keeps other files from making such calls, and lists the
 * few that reach sockets, logs, slots and /proc by themselves. Use folder.h and file.h instead. */
#ifndef CKPTD_FS_SYS_H
#define CKPTD_FS_SYS_H

#include <limits.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/types.h>

int sys_openat(int folder_fd, const char *name, int flags, mode_t mode);
int sys_close(int fd);
ssize_t sys_pread(int fd, void *data, size_t size, off_t offset);
ssize_t sys_pwrite(int fd, const void *data, size_t size, off_t offset);
int sys_fallocate(int fd, off_t size);
int sys_ftruncate(int fd, off_t size);
int sys_fsync(int fd);
int sys_touch(int fd);
int sys_set_direct(int fd, bool direct);
int sys_drop_cache(int fd);
int sys_flock(int fd, int operation);
/* Does not follow a link. An empty name means folder_fd itself, which may be any file. */
int sys_statat(int folder_fd, const char *name, struct stat *status);
/* Has a filesystem that caches ask its server again about that name, taken as in sys_statat. */
int sys_refresh(int folder_fd, const char *name);
/* These two follow links. */
int sys_stat(const char *path, struct stat *status);
int sys_realpath(const char *path, char resolved[PATH_MAX]);
int sys_fstatvfs(int fd, struct statvfs *status);
ssize_t sys_getdents(int fd, void *entries, size_t size);
int sys_mkdirat(int folder_fd, const char *name, mode_t mode);
int sys_renameat(int from_fd, const char *from, int to_fd, const char *to);
int sys_linkat(int from_fd, const char *from, int to_fd, const char *to);
int sys_symlinkat(const char *target, int folder_fd, const char *name);
ssize_t sys_readlinkat(int folder_fd, const char *name, char *target, size_t size);
int sys_unlinkat(int folder_fd, const char *name, int flags);

/* Evaluates `call` until no signal interrupts it. */
#define SYS_RETRY(result, call) \
    do {                        \
        (result) = (call);      \
    } while ((result) < 0 && errno == EINTR)

#endif

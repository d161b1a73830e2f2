/* Preloaded, it makes one kind of call on packs fail or dawdle. The file named by $DISK_FAULT says
 * which, as in "sync 5" for that errno, or "sync 0" for a delay. Without the file, all is well.
 * "late" stands for the large reads that reach past a chunk's first piece, and "piece" for those of
 * them that are no whole chunk. With $DISK_BLOCK_BYTES, files ask for reads of that size. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

enum { DELAY_US = 30000, LARGE_BYTES = 65536, LATE_BYTES = 3 * LARGE_BYTES };

static bool is_pack(int fd)
{
    char link[64];
    char path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".pack") != NULL;
}

static int planned_errno(const char *call, int fd)
{
    const char *plan_path = getenv("DISK_FAULT");
    const int plan_fd = plan_path != NULL && is_pack(fd) ? open(plan_path, O_RDONLY) : -1;
    if (plan_fd < 0) {
        return 0;
    }
    char plan[64] = "";
    const bool applies = read(plan_fd, plan, sizeof plan - 1) > 0 && strstr(plan, call) == plan;
    syscall(SYS_close, plan_fd);
    const int number = applies ? (int)strtol(plan + strlen(call), NULL, 10) : 0;
    if (applies && number == 0) {
        usleep(DELAY_US);
    }
    return number;
}

static int fail(int number)
{
    errno = number;
    return -1;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved */
EXPORTED ssize_t pread(int fd, void *data, size_t size, off_t offset)
{
    const bool is_late = size >= LARGE_BYTES && (size_t)offset + size > LATE_BYTES;
    const int number = planned_errno("read", fd) + (is_late ? planned_errno("late", fd) : 0) +
                       (is_late && size < LATE_BYTES ? planned_errno("piece", fd) : 0);
    return number != 0 ? fail(number) : syscall(SYS_pread64, fd, data, size, offset);
}

EXPORTED int fstatat(int folder_fd, const char *name, struct stat *status, int flags)
{
    const int result = (int)syscall(SYS_newfstatat, folder_fd, name, status, flags);
    const char *block_bytes = getenv("DISK_BLOCK_BYTES");
    if (result == 0 && block_bytes != NULL) {
        status->st_blksize = strtol(block_bytes, NULL, 10);
    }
    return result;
}

EXPORTED ssize_t pwrite(int fd, const void *data, size_t size, off_t offset)
{
    const int number = planned_errno("write", fd);
    return number != 0 ? fail(number) : syscall(SYS_pwrite64, fd, data, size, offset);
}

EXPORTED int fsync(int fd)
{
    const int number = planned_errno("sync", fd);
    return number != 0 ? fail(number) : (int)syscall(SYS_fsync, fd);
}

EXPORTED int fdatasync(int fd)
{
    return fsync(fd);
}

EXPORTED int close(int fd)
{
    const int number = planned_errno("close", fd);
    const int result = (int)syscall(SYS_close, fd);
    return number != 0 ? fail(number) : result;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

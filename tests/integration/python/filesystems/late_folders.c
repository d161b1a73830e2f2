/* To preload: a folder that mkdir has found is missing to the next opens, as under a negative cache
 * that nothing can refresh. Every folder seems to have been made by another node. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MISSES = 2 };

static _Thread_local char hidden[4096];
static _Thread_local int misses_left;

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved */
int mkdirat(int folder_fd, const char *name, mode_t mode)
{
    if (syscall(SYS_mkdirat, folder_fd, name, mode) == 0) {
        snprintf(hidden, sizeof hidden, "%s", name);
        misses_left = MISSES;
        errno = EEXIST;
    }
    return -1;
}

int openat(int folder_fd, const char *name, int flags, ...)
{
    if (misses_left > 0 && strcmp(name, hidden) == 0) {
        misses_left--;
        errno = ENOENT;
        return -1;
    }
    va_list arguments;
    va_start(arguments, flags);
    const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return (int)syscall(SYS_openat, folder_fd, name, flags, mode);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

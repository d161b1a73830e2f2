/* The daemon on a filesystem that behaves as a shared one may. Files beside its socket say how:
 *
 *   SOCKET.late    what another process renamed into place is not seen for a while
 *   SOCKET.lies    every rename is done, and reported as failed
 *   SOCKET.index   the rename of an index waits until this file goes, and makes SOCKET.held
 *   SOCKET.commit  the same, for the rename that commits
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "daemon/server.h"

/* As in tests/crash/wrapper.h, without the record of what has fired. */
#define WRAP(type, name, ...)        \
    type __real_##name(__VA_ARGS__); \
    type __wrap_##name(__VA_ARGS__); \
    type __wrap_##name(__VA_ARGS__)

enum { LATE_MS = 400, MAX_RENAMED = 256 };

static const char *socket_path;
static _Atomic ino_t renamed[MAX_RENAMED];
static _Atomic unsigned renamed_count;

static int open_switch(const char *suffix, int flags)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.%s", socket_path, suffix);
    return open(path, flags | O_CLOEXEC, 0600);
}

static bool is_on(const char *suffix)
{
    const int fd = open_switch(suffix, O_RDONLY);
    return fd >= 0 && close(fd) == 0;
}

static bool is_hidden(int folder_fd, const char *name)
{
    struct stat status;
    if ((strstr(name, "-step-") == NULL && strstr(name, ".jsonl") == NULL &&
         strstr(name, ".failed") == NULL) ||
        !is_on("late") || fstatat(folder_fd, name, &status, AT_SYMLINK_NOFOLLOW) != 0) {
        return false;
    }
    for (size_t i = 0; i < MAX_RENAMED; i++) {
        if (renamed[i] == status.st_ino) {
            return false;
        }
    }
    return clock_wall_ms() < (uint64_t)status.st_ctim.tv_sec * 1000 +
                                 (uint64_t)status.st_ctim.tv_nsec / NS_PER_MS + LATE_MS;
}

WRAP(ckptd_code, server_run, const daemon_config *config, listener *sockets, ckptd_error *error)
{
    socket_path = config->socket_path;
    return __real_server_run(config, sockets, error);
}

WRAP(int, sys_renameat, int from_fd, const char *from, int to_fd, const char *to)
{
    const char *gate = strstr(to, ".jsonl") != NULL   ? "index"
                       : strstr(to, "-step-") != NULL ? "commit"
                                                      : NULL;
    if (gate != NULL && is_on(gate)) {
        close(open_switch("held", O_WRONLY | O_CREAT));
        while (is_on(gate)) {
            clock_sleep_ms(2);
        }
    }
    struct stat status;
    if (fstatat(from_fd, from, &status, AT_SYMLINK_NOFOLLOW) == 0) {
        renamed[renamed_count++ % MAX_RENAMED] = status.st_ino;
    }
    const int result = __real_sys_renameat(from_fd, from, to_fd, to);
    if (result == 0 && is_on("lies")) {
        errno = ENOENT; /* what a repeated request gets */
        return -1;
    }
    return result;
}

WRAP(int, sys_statat, int folder_fd, const char *name, struct stat *status)
{
    if (is_hidden(folder_fd, name)) {
        errno = ENOENT;
        return -1;
    }
    return __real_sys_statat(folder_fd, name, status);
}

WRAP(ssize_t, sys_getdents, int fd, void *entries, size_t size)
{
    const ssize_t got = __real_sys_getdents(fd, entries, size);
    for (ssize_t at = 0; at < got;) {
        struct dirent64 *entry = (void *)((char *)entries + at);
        if (is_hidden(fd, entry->d_name)) {
            memcpy(entry->d_name, ".", sizeof ".");
        }
        at += entry->d_reclen;
    }
    return got;
}

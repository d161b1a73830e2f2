#include "daemon/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "proto/base/size.h"

#define MAX_FILE_BYTES MIB

static bool own_file;

ckptd_code log_to_file(const char *path, ckptd_error *error)
{
    const int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0) {
        return error_errno(error, errno, "opening the log %s", path);
    }
    dup2(fd, STDERR_FILENO);
    close(fd);
    own_file = true;
    return CKPTD_OK;
}

void log_line(log_level level, const char *format, ...)
{
    static const char *const labels[] = {"error: ", "warning: ", ""};
    char line[2 * CKPTD_MESSAGE_BYTES];
    const time_t now = time(NULL);
    struct tm parts;
    size_t used = strftime(line, sizeof line, "%Y-%m-%dT%H:%M:%SZ ", gmtime_r(&now, &parts));
    used += (size_t)snprintf(line + used, sizeof line - used, "%s", labels[level]);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + used, sizeof line - used, format, arguments);
    va_end(arguments);

    /* Paths and names come from clients, and must not forge lines or steer a terminal. */
    for (; line[used] != '\0'; used++) {
        if ((unsigned char)line[used] < 0x20 || line[used] == 0x7f) {
            line[used] = '?';
        }
    }
    line[used++] = '\n';
    const bool full = own_file && lseek(STDERR_FILENO, 0, SEEK_END) > (off_t)MAX_FILE_BYTES;
    if (!full || ftruncate(STDERR_FILENO, 0) == 0) {
        const ssize_t written = write(STDERR_FILENO, line, used);
        (void)written; /* there is nowhere to report that the log failed */
    }
}

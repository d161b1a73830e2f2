/* Linked into the daemon, this triggers the failpoints that failpoints.h describes. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/fs/sys.h"
#include "common/util/clock.h"
#include "daemon/ipc/client_events.h"
#include "tests/support/c/failpoints.h"

ssize_t __real_sys_pwrite(int fd, const void *data, size_t size, off_t offset);
ssize_t __wrap_sys_pwrite(int fd, const void *data, size_t size, off_t offset);
int __real_sys_linkat(int from_fd, const char *from, int to_fd, const char *to);
int __wrap_sys_linkat(int from_fd, const char *from, int to_fd, const char *to);
void __real_client_events_observe(const struct client_list *clients, const session_event *event);
void __wrap_client_events_observe(const struct client_list *clients, const session_event *event);

static inner_path path_of(const char *failpoint)
{
    return name_in(getenv(FAILPOINT_VARIABLE), failpoint);
}

static bool is_set(const char *failpoint, off_t offset)
{
    struct stat status;
    return stat(path_of(failpoint).text, &status) == 0 && offset >= status.st_size;
}

ssize_t __wrap_sys_pwrite(int fd, const void *data, size_t size, off_t offset)
{
    if (is_set(FAILPOINT_STALL, offset)) {
        close(open(path_of(FAILPOINT_STALLED).text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    }
    while (is_set(FAILPOINT_STALL, offset)) {
        clock_sleep_ms(2);
    }
    if (is_set(FAILPOINT_DIE_ALWAYS, offset) ||
        (is_set(FAILPOINT_DIE_WRITING, offset) &&
         unlink(path_of(FAILPOINT_DIE_WRITING).text) == 0)) {
        raise(SIGKILL);
    }
    if (is_set(FAILPOINT_FULL, offset)) {
        errno = ENOSPC;
        return -1;
    }
    return __real_sys_pwrite(fd, data, size, offset);
}

int __wrap_sys_linkat(int from_fd, const char *from, int to_fd, const char *to)
{
    const int number = is_set(FAILPOINT_NO_LINKS, 0)         ? EPERM
                       : is_set(FAILPOINT_TOO_MANY_LINKS, 0) ? EMLINK
                                                             : 0;
    errno = number;
    return number != 0 ? -1 : __real_sys_linkat(from_fd, from, to_fd, to);
}

void __wrap_client_events_observe(const struct client_list *clients, const session_event *event)
{
    if (event->kind == SESSION_EVENT_SETTLED &&
        unlink(path_of(FAILPOINT_DIE_UNREPORTED).text) == 0) {
        raise(SIGKILL);
    }
    __real_client_events_observe(clients, event);
}

#include "daemon/os/daemonize.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/util/size.h"
#include "daemon/os/log.h"

void daemonize_close_inherited(void)
{
#ifdef SYS_close_range
    if (syscall(SYS_close_range, STDERR_FILENO + 1, UINT_MAX, 0) == 0) {
        return;
    }
#endif
    const int limit = (int)size_min((uint64_t)sysconf(_SC_OPEN_MAX), MIB);
    for (int fd = STDERR_FILENO + 1; fd < limit; fd++) {
        close(fd);
    }
}

ckptd_code daemonize_from_parent(const char *log_path, ckptd_error *error)
{
    const int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (null_fd < 0 || chdir("/") != 0) {
        return error_errno(error, errno, "detaching");
    }
    dup2(null_fd, STDIN_FILENO);
    dup2(null_fd, STDOUT_FILENO);
    close(null_fd);
    TRY(log_to_file(log_path, error));

    const pid_t child = fork();
    if (child < 0) {
        return error_errno(error, errno, "forking");
    }
    if (child > 0) {
        _exit(0);
    }
    setsid();
    /* The trainer's thread may be bound to one core, and this daemon will serve others too. The
     * kernel keeps the mask within the cgroup's CPUs. */
    cpu_set_t all;
    memset(&all, 0xff, sizeof all);
    sched_setaffinity(0, sizeof all, &all);
    return CKPTD_OK;
}

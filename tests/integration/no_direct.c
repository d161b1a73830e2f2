/* Linked into the daemon, this is a filesystem that accepts direct mode and refuses its writes. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

#include "common/fs/sys.h"

ssize_t __real_sys_pwrite(int fd, const void *data, size_t size, off_t offset);
ssize_t __wrap_sys_pwrite(int fd, const void *data, size_t size, off_t offset);

ssize_t __wrap_sys_pwrite(int fd, const void *data, size_t size, off_t offset)
{
    if ((fcntl(fd, F_GETFL) & O_DIRECT) == 0) {
        return __real_sys_pwrite(fd, data, size, offset);
    }
    fputs("refused a direct write\n", stderr);
    errno = EINVAL;
    return -1;
}

/* Preloaded, it makes each pwrite wait for a byte from the FIFO named by $DISK_GATE. Once
 * nobody holds that open for writing, all is well. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved */
ssize_t pwrite(int fd, const void *data, size_t size, off_t offset)
{
    const char *path = getenv("DISK_GATE");
    const int gate = path != NULL ? open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    if (gate >= 0) {
        char byte = 0;
        while (read(gate, &byte, 1) < 0) {
            usleep(2000);
        }
        close(gate);
    }
    return syscall(SYS_pwrite64, fd, data, size, offset);
}

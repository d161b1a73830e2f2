/* Preloaded into ckptctl, this is a machine with the one oddity that $ODD names. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <mntent.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LARGE_WRITE_BYTES = 1 << 20 };

static bool is_odd(const char *name)
{
    const char *odd = getenv("ODD");
    return odd != NULL && strcmp(odd, name) == 0;
}

static int fail_with(int number)
{
    errno = number;
    return -1;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved */
ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset)
{
    const bool is_large = size >= LARGE_WRITE_BYTES;
    if (is_odd("no-direct") && (fcntl(fd, F_GETFL) & O_DIRECT) != 0) {
        return fail_with(EINVAL);
    }
    if (is_odd("quota") && is_large) {
        return fail_with(EDQUOT);
    }
    if (is_odd("slow") && is_large) {
        usleep(510000);
    }
    while (is_odd("hung") && is_large) {
        pause();
    }
    if (is_odd("garbles") && !is_large) {
        return syscall(SYS_pwrite64, fd, "garbled", size, offset);
    }
    return is_odd("instant") && is_large ? (ssize_t)size
                                         : syscall(SYS_pwrite64, fd, data, size, offset);
}

int fsync(int fd)
{
    static bool has_waited;
    if (is_odd("crash")) {
        raise(SIGKILL);
    }
    if (is_odd("slow-sync") && !has_waited) {
        has_waited = true;
        sleep(1);
    }
    return is_odd("no-sync") ? fail_with(EIO) : is_odd("instant") ? 0 : (int)syscall(SYS_fsync, fd);
}

int fallocate64(int fd, int mode, off64_t offset, off64_t size)
{
    return is_odd("instant") ? 0 : (int)syscall(SYS_fallocate, fd, mode, offset, size);
}

int flock(int fd, int operation)
{
    return is_odd("no-locks") ? fail_with(ENOSYS) : (int)syscall(SYS_flock, fd, operation);
}

int renameat(int from_fd, const char *from, int to_fd, const char *to)
{
    if (is_odd("no-rename") && strcmp(from, "first") == 0) {
        return fail_with(EXDEV);
    }
    return is_odd("replaces") && strcmp(from, "second") == 0
               ? 0
               : (int)syscall(SYS_renameat2, from_fd, from, to_fd, to, 0);
}

int symlinkat(const char *target, int fd, const char *name)
{
    return is_odd("no-symlinks") ? fail_with(EPERM) : (int)syscall(SYS_symlinkat, target, fd, name);
}

int linkat(int from_fd, const char *from, int to_fd, const char *to, int flags)
{
    return is_odd("no-links") ? fail_with(EPERM)
                              : (int)syscall(SYS_linkat, from_fd, from, to_fd, to, flags);
}

int unlinkat(int fd, const char *name, int flags)
{
    return is_odd("no-removal") && strncmp(name, ".ckptd-doctor-", strlen(".ckptd-doctor-")) == 0
               ? fail_with(EBUSY)
               : (int)syscall(SYS_unlinkat, fd, name, flags);
}

int access(const char *path, int mode)
{
    if (strcmp(path, "/dev/nvidiactl") == 0) {
        return is_odd("gpu") ? 0 : fail_with(ENOENT);
    }
    return faccessat(AT_FDCWD, path, mode, 0);
}

/* $ODD_MOUNTS is a file that stands in for the table of mounts. */
FILE *setmntent(const char *path, const char *mode)
{
    const char *other = getenv("ODD_MOUNTS");
    return fopen(other != NULL ? other : path, mode);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* $ODD_CUDA is a call that fails in the simulated runtime, with the error $ODD_CUDA_STATUS. */
__attribute__((constructor)) static void failpoint_cuda(void)
{
    const char *call = getenv("ODD_CUDA");
    const char *status = getenv("ODD_CUDA_STATUS");
    if (call != NULL && status != NULL) {
        void *address = dlsym(dlopen(getenv("CKPTD_CUDART"), RTLD_NOW), "cuda_sim_fail");
        void (*sim_fail)(const char *, unsigned, unsigned, unsigned) = NULL;
        memcpy(&sim_fail, &address, sizeof address);
        sim_fail(call, 0, 1, (unsigned)strtoul(status, NULL, 10));
    }
}

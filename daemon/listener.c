#include "daemon/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/forkguard.h"

typedef struct lock_path {
    char text[sizeof(struct sockaddr_un) + sizeof ADDRESS_LOCK_SUFFIX];
} lock_path;

static lock_path lock_path_of(const listener *opened)
{
    lock_path path;
    snprintf(path.text, sizeof path.text, "%s" ADDRESS_LOCK_SUFFIX, opened->place.socket.sun_path);
    return path;
}

static ckptd_code taken(const listener *opened, ckptd_error *error)
{
    return error_set(error, CKPTD_ERR_LOCKED, "another daemon is running on %s",
                     opened->place.socket.sun_path);
}

/* A daemon unlinks its lock as it leaves, so the file that was locked must still be the path's. */
static ckptd_code lock(listener *opened, ckptd_error *error)
{
    const lock_path path = lock_path_of(opened);
    for (;;) {
        const int fd = open(path.text, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (fd < 0) {
            return error_errno(error, errno, "creating %s", path.text);
        }
        if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
            close(fd);
            return taken(opened, error);
        }
        struct stat locked;
        struct stat named;
        if (fstat(fd, &locked) == 0 && lstat(path.text, &named) == 0 &&
            locked.st_ino == named.st_ino) {
            opened->lock_fd = fd;
            return CKPTD_OK;
        }
        close(fd);
    }
}

static void unlock(listener *opened)
{
    unlink(lock_path_of(opened).text);
    close(opened->lock_fd);
    opened->lock_fd = -1;
}

static ckptd_code remove_stale(const listener *opened, ckptd_error *error)
{
    const char *path = opened->place.socket.sun_path;
    struct stat status;
    if (lstat(path, &status) != 0) {
        return CKPTD_OK;
    }
    if (!S_ISSOCK(status.st_mode)) {
        return error_set(error, CKPTD_ERR_INVALID, "%s exists and is not a socket", path);
    }
    int probe = -1;
    const ckptd_code code = address_connect(&opened->place, false, &probe, error);
    forkguard_close(&probe);
    if (code != CKPTD_ERR_NOT_FOUND) {
        return code == CKPTD_OK ? taken(opened, error) : code;
    }
    return unlink(path) == 0 ? CKPTD_OK : error_errno(error, errno, "removing the stale %s", path);
}

static ckptd_code bind_socket(listener *opened, ckptd_error *error)
{
    const struct sockaddr_un *name = &opened->place.socket;
    opened->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    const mode_t before = umask(0177);
    const bool listening = opened->fd >= 0 &&
                           bind(opened->fd, (const struct sockaddr *)name, sizeof *name) == 0 &&
                           listen(opened->fd, SOMAXCONN) == 0;
    umask(before);
    return listening ? CKPTD_OK : error_errno(error, errno, "listening on %s", name->sun_path);
}

ckptd_code listener_open(const char *path, listener *opened, ckptd_error *error)
{
    opened->fd = opened->lock_fd = -1;
    TRY(address_resolve(path, &opened->place, error));
    TRY(address_make_directory(&opened->place, error));
    TRY(lock(opened, error));
    ckptd_code code = remove_stale(opened, error);
    if (code == CKPTD_OK) {
        code = bind_socket(opened, error);
    }
    if (code != CKPTD_OK) {
        unlock(opened);
        listener_close(opened);
    }
    return code;
}

void listener_retire(listener *opened)
{
    if (opened->lock_fd < 0) {
        return;
    }
    /* If someone removed the lock file, the path may be a successor's by now. */
    struct stat status;
    if (fstat(opened->lock_fd, &status) == 0 && status.st_nlink > 0) {
        unlink(opened->place.socket.sun_path);
        unlock(opened);
    } else {
        close(opened->lock_fd);
        opened->lock_fd = -1;
    }
    shutdown(opened->fd, SHUT_RD);
}

void listener_close(listener *opened)
{
    listener_retire(opened);
    if (opened->fd >= 0) {
        close(opened->fd);
        opened->fd = -1;
    }
}

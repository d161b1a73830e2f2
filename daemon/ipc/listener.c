#include "daemon/ipc/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/forkguard.h"
#include "daemon/ipc/systemd_socket.h"

typedef struct lock_path {
    char text[sizeof(struct sockaddr_un) + sizeof ADDRESS_LOCK_SUFFIX];
} lock_path;

static lock_path lock_path_of(const listener *opened)
{
    lock_path path;
    snprintf(path.text, sizeof path.text, "%s" ADDRESS_LOCK_SUFFIX, opened->place.socket.sun_path);
    return path;
}

static ckptd_code taken(const address *place, ckptd_error *error)
{
    return error_set(error, CKPTD_ERR_LOCKED, "another daemon is running on %s",
                     place->socket.sun_path);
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
            return taken(&opened->place, error);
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

static ckptd_code remove_stale(const address *place, ckptd_error *error)
{
    const char *path = place->socket.sun_path;
    struct stat status;
    if (lstat(path, &status) != 0) {
        return CKPTD_OK;
    }
    if (!S_ISSOCK(status.st_mode)) {
        return error_set(error, CKPTD_ERR_INVALID, "%s exists and is not a socket", path);
    }
    int probe = -1;
    const ckptd_code code = address_connect(place, false, &probe, error);
    forkguard_close(&probe);
    if (code != CKPTD_ERR_NOT_FOUND) {
        return code == CKPTD_OK ? taken(place, error) : code;
    }
    return unlink(path) == 0 ? CKPTD_OK : error_errno(error, errno, "removing the stale %s", path);
}

/* The daemon's user is no member of the monitor group, so cannot give it the socket. Then anyone
 * may connect, and the check of each peer's credentials decides. */
static ckptd_code bind_socket(const listener *opened, const address *place, int *fd,
                              ckptd_error *error)
{
    TRY(remove_stale(place, error));
    const struct sockaddr_un *name = &place->socket;
    *fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    /* bind gives the file the socket's own mode. */
    const bool listening = *fd >= 0 && fchmod(*fd, opened->admits_others ? 0666 : 0600) == 0 &&
                           bind(*fd, (const struct sockaddr *)name, sizeof *name) == 0 &&
                           listen(*fd, SOMAXCONN) == 0;
    if (listening) {
        return CKPTD_OK;
    }
    error_format_errno(error, errno, "listening on %s", name->sun_path);
    forkguard_close(fd);
    return error_code(error);
}

/* Under the units, systemd has made the folder, and removes it after a crash too. */
static ckptd_code open_monitor(listener *opened, ckptd_error *error)
{
    address monitor;
    if (!address_of_monitor(&opened->place, &monitor)) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "the path %s" ADDRESS_MONITOR_SUFFIX " is too long for a socket",
                         opened->place.socket.sun_path);
    }
    char folder[sizeof monitor.socket];
    snprintf(folder, sizeof folder, "%s" ADDRESS_MONITOR_FOLDER_SUFFIX,
             opened->place.socket.sun_path);
    if (mkdir(folder, 0755) != 0 && errno != EEXIST) {
        return error_errno(error, errno, "creating %s", folder);
    }
    return bind_socket(opened, &monitor, &opened->monitor_fd, error);
}

ckptd_code listener_open(const char *path, bool admits_others, listener *opened, ckptd_error *error)
{
    *opened = (listener){.fd = -1, .lock_fd = -1, .monitor_fd = -1, .admits_others = admits_others};
    TRY(systemd_socket_take(&opened->fd, &opened->place, error));
    if (opened->fd >= 0) {
        opened->activated = true;
        return open_monitor(opened, error);
    }
    TRY(address_resolve(path, &opened->place, error));
    if (opened->place.is_service) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "%s is systemd's, which starts the daemon when it is needed; give "
                         "--socket to run another",
                         opened->place.socket.sun_path);
    }
    TRY(address_make_directory(&opened->place, error));
    TRY(lock(opened, error));
    const ckptd_code code = bind_socket(opened, &opened->place, &opened->fd, error);
    if (code != CKPTD_OK) {
        unlock(opened);
        listener_close(opened);
    }
    return code;
}

/* If someone removed the lock file, the path may be a successor's by now. */
static bool has_lock(const listener *opened)
{
    struct stat status;
    return fstat(opened->lock_fd, &status) == 0 && status.st_nlink > 0;
}

bool listener_has_lost_path(const listener *opened)
{
    struct stat status;
    return opened->lock_fd >= 0 && lstat(opened->place.socket.sun_path, &status) != 0 &&
           errno == ENOENT;
}

ckptd_code listener_renew(listener *opened, ckptd_error *error)
{
    if (!has_lock(opened)) {
        const int removed_fd = opened->lock_fd;
        TRY(lock(opened, error));
        close(removed_fd);
    }
    int fd = -1;
    TRY(bind_socket(opened, &opened->place, &fd, error));
    dup3(fd, opened->fd, O_CLOEXEC);
    close(fd);
    return CKPTD_OK;
}

void listener_retire(listener *opened)
{
    if (opened->lock_fd < 0) {
        return;
    }
    if (has_lock(opened)) {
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
    address monitor;
    if (opened->monitor_fd >= 0 && address_of_monitor(&opened->place, &monitor)) {
        unlink(monitor.socket.sun_path);
        forkguard_close(&opened->monitor_fd);
    }
    if (opened->fd >= 0 && !opened->activated) {
        close(opened->fd);
        opened->fd = -1;
    }
}

#include "proto/wire/address.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#include "proto/base/clock.h"
#include "proto/base/forkguard.h"
#include "proto/wire/message.h"

enum { BACKLOG_PATIENCE_MS = 5000 };

static bool is_set(const char *text)
{
    return text != NULL && text[0] != '\0';
}

static bool find_service(char *path, size_t size)
{
    struct passwd entry;
    struct passwd *user = NULL;
    char strings[4096];
    struct stat status;
    if (stat("/run/ckptd", &status) != 0 ||
        getpwuid_r(geteuid(), &entry, strings, sizeof strings, &user) != 0 || user == NULL) {
        return false;
    }
    snprintf(path, size, "/run/ckptd/%s.sock", user->pw_name);
    return stat(path, &status) == 0 && S_ISSOCK(status.st_mode);
}

/* A scheduler kills all that a job started when the job ends, so jobs must not share a daemon. The
 * directory is in /tmp whatever TMPDIR says: that may be too long for a socket, or on a network
 * filesystem, or differ between a trainer and the shell that asks for its status. */
static void name_private(char *path, size_t size)
{
    static const char *const variables[] = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"};
    char job[40] = "";
    for (size_t i = 0; i < COUNT_OF(variables) && job[0] == '\0'; i++) {
        const char *id = getenv(variables[i]);
        if (is_set(id)) {
            snprintf(job, sizeof job, "-job-%s", id);
        }
    }
    for (char *at = job; *at != '\0'; at++) {
        *at = isalnum((unsigned char)*at) ? *at : '-';
    }
    snprintf(path, size, "/tmp/ckptd-%u/v%d%s.sock", geteuid(), PROTOCOL_VERSION, job);
}

ckptd_code address_resolve(const char *path, address *resolved, ckptd_error *error)
{
    *resolved = (address){.socket.sun_family = AF_UNIX};
    char chosen[PATH_MAX];
    path = is_set(path) ? path : getenv("CKPTD_SOCKET");
    if (!is_set(path)) {
        resolved->is_service = find_service(chosen, sizeof chosen);
        resolved->is_private = !resolved->is_service;
        if (resolved->is_private) {
            name_private(chosen, sizeof chosen);
        }
        path = chosen;
    }
    char here[PATH_MAX] = "";
    if (path[0] != '/' && getcwd(here, sizeof here) == NULL) {
        return error_errno(error, errno, "finding the socket %s", path);
    }
    const char *joint = path[0] == '/' ? "" : "/";
    const size_t room = sizeof resolved->socket.sun_path;
    if ((size_t)snprintf(resolved->socket.sun_path, room, "%s%s%s", here, joint, path) >= room) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "the socket's path %s%s%s is too long: Linux allows %zu bytes", here,
                         joint, path, room - 1);
    }
    return CKPTD_OK;
}

ckptd_code address_make_directory(const address *place, ckptd_error *error)
{
    char path[sizeof place->socket.sun_path];
    memcpy(path, place->socket.sun_path, sizeof path);
    char *last = strrchr(path, '/');
    if (last == NULL || last == path) {
        return CKPTD_OK;
    }
    *last = '\0';
    if (mkdir(path, 0700) != 0 && errno != EEXIST) {
        return error_errno(error, errno, "creating the socket's directory %s", path);
    }
    struct stat status;
    if (place->is_private && (lstat(path, &status) != 0 || !S_ISDIR(status.st_mode) ||
                              status.st_uid != geteuid() || (status.st_mode & 022) != 0)) {
        return error_set(error, CKPTD_ERR_DENIED,
                         "%s is not a directory that only this user can write: remove it, or set "
                         "CKPTD_SOCKET to a path in one",
                         path);
    }
    return CKPTD_OK;
}

static ckptd_code check_listener(int fd, const char *path, ckptd_error *error)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
        return error_errno(error, errno, "asking who listens on %s", path);
    }
    return peer.uid == geteuid() || peer.uid == 0
               ? CKPTD_OK
               : error_set(
                     error, CKPTD_ERR_DENIED,
                     "the daemon on %s belongs to another user (uid %u), so it is not trusted",
                     path, peer.uid);
}

/* Another client's flood can fill the backlog, and only a blocking socket can wait for room. */
static bool connect_patiently(int fd, const struct sockaddr_un *name)
{
    const uint64_t deadline_ms = clock_ms() + BACKLOG_PATIENCE_MS;
    const struct timeval slice = {.tv_usec = 100000};
    if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &slice, sizeof slice) != 0) {
        return false;
    }
    while (connect(fd, (const struct sockaddr *)name, sizeof *name) != 0) {
        if ((errno != EAGAIN && errno != EINTR) || clock_ms() >= deadline_ms) {
            return false;
        }
    }
    return fcntl(fd, F_SETFL, O_NONBLOCK) == 0;
}

ckptd_code address_connect(const address *place, bool for_saving, int *fd, ckptd_error *error)
{
    const char *path = place->socket.sun_path;
    forkguard_begin();
    *fd = forkguard_end(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (*fd < 0) {
        return error_errno(error, errno, "making a socket");
    }
    ckptd_code code = CKPTD_OK;
    if (!connect_patiently(*fd, &place->socket)) {
        code = errno == ENOENT || errno == ECONNREFUSED
                   ? error_set(error, CKPTD_ERR_NOT_FOUND, "no daemon listens on %s", path)
                   : error_errno(error, errno, "connecting to the daemon on %s", path);
    } else if (for_saving || place->is_private) {
        code = check_listener(*fd, path, error);
    }
    if (code != CKPTD_OK) {
        forkguard_close(fd);
    }
    return code;
}

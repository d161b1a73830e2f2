#include "proto/address.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/text.h"
#include "proto/message.h"

#define SERVICE_FOLDER "/run/ckptd/"
#define SERVICE_SUFFIX ".sock"
#define SERVICE_PATTERN SERVICE_FOLDER "*" SERVICE_SUFFIX
#define USER_SERVICE_PATTERN "/run/user/*/ckptd.sock"
#define PRIVATE_PATTERN "/tmp/ckptd-*/*.sock"

enum { BACKLOG_PATIENCE_MS = 5000 };

static bool is_set(const char *text)
{
    return text != NULL && text[0] != '\0';
}

static bool is_socket(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISSOCK(status.st_mode);
}

static bool matches(const char *pattern, const char *path)
{
    return fnmatch(pattern, path, FNM_PATHNAME) == 0;
}

/* A daemon that made such a socket itself, as a sidecar may, has its lock beside it. */
static bool is_systemds(const char *path)
{
    char lock[PATH_MAX];
    snprintf(lock, sizeof lock, "%s" ADDRESS_LOCK_SUFFIX, path);
    return (matches(SERVICE_PATTERN, path) || matches(USER_SERVICE_PATTERN, path)) &&
           is_socket(path) && access(lock, F_OK) != 0;
}

static bool find_by_name(char *path, size_t size)
{
    struct passwd entry;
    struct passwd *user = NULL;
    char strings[4096];
    if (access(SERVICE_FOLDER, F_OK) != 0 ||
        getpwuid_r(geteuid(), &entry, strings, sizeof strings, &user) != 0 || user == NULL) {
        return false;
    }
    snprintf(path, size, SERVICE_FOLDER "%s" SERVICE_SUFFIX, user->pw_name);
    return is_socket(path);
}

/* The uid serves a user whose name cannot stand in a unit's, or whom a container does not know. */
static bool find_service(char *path, size_t size)
{
    if (find_by_name(path, size)) {
        return true;
    }
    snprintf(path, size, SERVICE_FOLDER "%u" SERVICE_SUFFIX, geteuid());
    if (is_socket(path)) {
        return true;
    }
    snprintf(path, size, "/run/user/%u/ckptd.sock", geteuid());
    return is_socket(path);
}

/* A scheduler kills all that a job started when the job ends, so jobs must not share a daemon. The
 * directory is in /tmp whatever TMPDIR says: that may be too long for a socket, or on a network
 * filesystem, or differ between a trainer and the shell that asks for its status. */
address address_private(void)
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
    address own = {.socket.sun_family = AF_UNIX, .is_private = true};
    snprintf(own.socket.sun_path, sizeof own.socket.sun_path, "/tmp/ckptd-%u/v%d%s.sock", geteuid(),
             PROTOCOL_VERSION, job);
    return own;
}

ckptd_code address_resolve(const char *path, address *resolved, ckptd_error *error)
{
    *resolved = (address){.socket.sun_family = AF_UNIX};
    char chosen[PATH_MAX];
    path = text_copy_trimmed(path, chosen, sizeof chosen);
    if (path == NULL) {
        path = text_copy_trimmed(getenv("CKPTD_SOCKET"), chosen, sizeof chosen);
    }
    resolved->is_named = path != NULL;
    if (!resolved->is_named) {
        if (!find_service(chosen, sizeof chosen)) {
            *resolved = address_private();
            return CKPTD_OK;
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
    resolved->is_service = is_systemds(resolved->socket.sun_path);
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

bool address_of_monitor(const address *place, address *monitor)
{
    *monitor = *place;
    const size_t length = strlen(place->socket.sun_path);
    if (length + sizeof ADDRESS_MONITOR_SUFFIX > sizeof monitor->socket.sun_path) {
        return false;
    }
    memcpy(monitor->socket.sun_path + length, ADDRESS_MONITOR_SUFFIX,
           sizeof ADDRESS_MONITOR_SUFFIX);
    return true;
}

/* In a shared folder, anyone can make a monitors' socket beside another user's daemon. */
static bool has_monitor(const address *place)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s" ADDRESS_MONITOR_FOLDER_SUFFIX, place->socket.sun_path);
    struct stat beside;
    struct stat door;
    return lstat(folder, &beside) == 0 && S_ISDIR(beside.st_mode) &&
           (stat(place->socket.sun_path, &door) != 0 || door.st_uid == beside.st_uid);
}

ckptd_code address_peek(const address *place, int *fd, ckptd_error *error)
{
    address monitor;
    if (address_of_monitor(place, &monitor) && (place->is_service || has_monitor(place))) {
        const ckptd_code code = address_connect(&monitor, false, fd, error);
        if (code != CKPTD_ERR_NOT_FOUND) {
            return code;
        }
    }
    if (place->is_service) {
        *fd = -1;
        return error_set(error, CKPTD_ERR_NOT_FOUND,
                         "no daemon is running on %s: systemd starts it when a job connects",
                         place->socket.sun_path);
    }
    return address_connect(place, false, fd, error);
}

void address_each(void (*found)(const address *place, void *context), void *context)
{
    static const char *const patterns[] = {SERVICE_PATTERN, USER_SERVICE_PATTERN, PRIVATE_PATTERN};
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        glob_t paths = {0};
        const bool any = glob(patterns[i], 0, NULL, &paths) == 0;
        for (size_t at = 0; any && at < paths.gl_pathc; at++) {
            address place;
            ckptd_error too_long;
            if (is_socket(paths.gl_pathv[at]) &&
                address_resolve(paths.gl_pathv[at], &place, &too_long) == CKPTD_OK) {
                found(&place, context);
            }
        }
        globfree(&paths);
    }
}

address_hint address_log_hint(const address *place)
{
    address_hint hint;
    const char *path = place->socket.sun_path;
    if (place->is_service && matches(SERVICE_PATTERN, path)) {
        const char *user = path + strlen(SERVICE_FOLDER);
        snprintf(hint.text, sizeof hint.text, "`journalctl -u ckptd@%.*s`",
                 (int)(strlen(user) - strlen(SERVICE_SUFFIX)), user);
    } else if (place->is_service) {
        snprintf(hint.text, sizeof hint.text, "`journalctl --user -u ckptd`");
    } else {
        snprintf(hint.text, sizeof hint.text, "%s" ADDRESS_LOG_SUFFIX, path);
        if (access(hint.text, F_OK) != 0) {
            hint.text[0] = '\0';
        }
    }
    return hint;
}

/* Is there a daemon, or will there be one at the first save? None is started to find out. */
#include <cjson/cJSON.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/doctor/check_groups.h"
#include "client/cli/node/client.h"
#include "client/cli/node/reply_fields.h"
#include "client/lib/internal/internal.h"
#include "common/util/forkguard.h"
#include "proto/message.h"

#define CHOOSE_SOCKET "set CKPTD_SOCKET to a short path in a local directory of this user's"
#define INSTALL_DAEMON "install the ckptd of this release, or set CKPTD_DAEMON to its path"

static void check_status(const check_context *self, const cJSON *status, const char *path)
{
    self->facts->budget_bytes = field_count(field(status, "memory"), "budget_bytes");
    self->facts->workers = field_count(status, "workers");
    self->facts->open_runs = (uint64_t)cJSON_GetArraySize(field(status, "runs"));
    const char *version = field_text(status, "version");
    char who[512];
    snprintf(who, sizeof who, "ckptd %.40s (%.40s, pid %" PRIu64 ") on %s", version,
             field_text(status, "kind"), field_count(status, "pid"), path);
    const char *restart = "restart the daemon from this release; it finishes its saves first";
    if (field_count(status, "protocol") != PROTOCOL_VERSION) {
        check_runner_report(self, GRADE_FAULT, restart, "%s speaks protocol %" PRIu64 ", not %d",
                            who, field_count(status, "protocol"), PROTOCOL_VERSION);
    } else if (strcmp(version, CKPTD_VERSION) != 0) {
        check_runner_report(self, GRADE_WARNING, restart,
                            "%s is not of this release, " CKPTD_VERSION, who);
    } else if (field_flag(status, "draining")) {
        check_runner_report(self, GRADE_WARNING, "ask again once it has finished its saves",
                            "%s is stopping", who);
    } else {
        check_runner_report(self, GRADE_OK, NULL, "%s", who);
    }
}

static void check_running(const check_context *self, int fd, const char *path)
{
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    forkguard_close(&fd);
    cJSON *status = NULL;
    ckptd_error error;
    if (peer.uid != geteuid() && peer.uid != 0) {
        check_runner_report(self, GRADE_FAULT, CHOOSE_SOCKET,
                            "the daemon on %s belongs to another user (uid %u)", path, peer.uid);
    } else if (client_query_status(self->args->socket_path, 2 * self->timeout_ms, &status,
                                   &error) != CKPTD_OK) {
        check_runner_report(self, GRADE_FAULT,
                            "check that CKPTD_SOCKET names this user's ckptd, and read its log",
                            "%s", error.message);
    } else {
        check_status(self, status, path);
        cJSON_Delete(status);
    }
}

static void check_service(const check_context *self, const address *place)
{
    const char *path = place->socket.sun_path;
    const int number = client_probe_socket(place);
    if (number == EPROTOTYPE) {
        check_runner_report(self, GRADE_OK, NULL,
                            "the service listens on %s, and starts for the first job", path);
    } else {
        check_runner_report(self, GRADE_FAULT, CLIENT_START_SERVICE,
                            "the service's socket %s is of no use: %s", path, strerror(number));
    }
}

/* The daemon makes the last level of its socket's directory, and no more. */
static ckptd_code check_socket_place(const address *place, ckptd_error *error)
{
    char path[sizeof place->socket.sun_path];
    memcpy(path, place->socket.sun_path, sizeof path);
    struct stat status;
    if (lstat(path, &status) == 0 && !S_ISSOCK(status.st_mode)) {
        return error_set(error, CKPTD_ERR_INVALID, "%s is in the way, and is not a socket", path);
    }
    char *directory = dirname(path);
    if (lstat(directory, &status) == 0) {
        TRY(address_make_directory(place, error));
    } else {
        directory = dirname(directory);
    }
    if (faccessat(AT_FDCWD, directory, W_OK | X_OK, AT_EACCESS) != 0) {
        return error_errno(error, errno, "no socket can be made in %s", directory);
    }
    return CKPTD_OK;
}

/* Keeps the first line that it prints, and returns its wait status. */
static int run_program(char *const *words, char *output, size_t room)
{
    int ends[2];
    const pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0) {
        snprintf(output, room, "%s", strerror(errno));
        return -1;
    }
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDOUT_FILENO);
        dup2(ends[1], STDERR_FILENO);
        execv(words[0], words);
        dprintf(STDERR_FILENO, "%s", strerror(errno));
        _exit(EXIT_FAILED);
    }
    close(ends[1]);
    size_t used = 0;
    for (ssize_t size = 0; (size = read(ends[0], output + used, room - 1 - used)) > 0;) {
        used += (size_t)size;
    }
    close(ends[0]);
    output[used] = '\0';
    output[strcspn(output, "\n")] = '\0';
    int status = -1;
    waitpid(child, &status, 0);
    return status;
}

static void check_program(check_context *self, char *program, const char *path)
{
    check_runner_step(self, "daemon", "trying the ckptd program");
    char output[1024];
    if (run_program((char *[]){program, "--version", NULL}, output, sizeof output) != 0) {
        check_runner_report(self, GRADE_FAULT, INSTALL_DAEMON, "%s does not start: %s", program,
                            output[0] != '\0' ? output : "it gives no reason");
    } else if (strcmp(output, "ckptd " CKPTD_VERSION) != 0) {
        check_runner_report(self, GRADE_WARNING, INSTALL_DAEMON,
                            "%s calls itself '%s', not ckptd " CKPTD_VERSION, program, output);
    } else if (run_program((char *[]){program, "--check", "--socket", (char *)path, NULL}, output,
                           sizeof output) != 0) {
        check_runner_report(self, GRADE_FAULT, "correct that variable, or unset it", "%s", output);
    } else {
        check_runner_report(self, GRADE_OK, NULL,
                            "none runs; the first job starts %s (" CKPTD_VERSION ") on %s", program,
                            path);
    }
}

static void check_startable(check_context *self, probe_daemon *found)
{
    const char *path = found->place.socket.sun_path;
    ckptd_error error;
    if (!found->may_start) {
        check_runner_report(self, GRADE_FAULT, "start ckptd, or unset CKPTD_AUTOSTART",
                            "no daemon listens on %s, and CKPTD_AUTOSTART forbids starting one",
                            path);
    } else if (found->program[0] == '\0') {
        check_runner_report(
            self, GRADE_FAULT, INSTALL_DAEMON,
            "no daemon listens on %s, and there is no ckptd beside ckptctl or on $PATH", path);
    } else if (check_socket_place(&found->place, &error) != CKPTD_OK) {
        check_runner_report(self, GRADE_FAULT, CHOOSE_SOCKET, "%s", error.message);
    } else {
        check_program(self, found->program, path);
    }
}

static void check_daemon(check_context *self)
{
    check_runner_step(self, "daemon", "asking the daemon");
    probe_daemon found;
    ckptd_error error;
    int fd = -1;
    ckptd_code code = probe_find_daemon(self->args->socket_path, &found, &error);
    if (code == CKPTD_OK) {
        code = address_peek(&found.place, &fd, &error);
    }
    if (code == CKPTD_OK) {
        check_running(self, fd, found.place.socket.sun_path);
    } else if (code != CKPTD_ERR_NOT_FOUND) {
        check_runner_report(self, GRADE_FAULT, CHOOSE_SOCKET, "%s", error.message);
    } else if (found.place.is_service || client_probe_socket(&found.place) == EPROTOTYPE) {
        check_service(self, &found.place);
    } else {
        check_startable(self, &found);
    }
}

const check_group daemon_checks = {
    "daemon", check_daemon,
    "read the daemon's log; if it was suspended, send it SIGCONT, and otherwise restart it"};

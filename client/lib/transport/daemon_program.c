#include "client/lib/transport/daemon_program.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/size.h"
#include "common/util/text.h"

#define PROGRAM_NAME "ckptd"

enum { START_TIMEOUT_MS = 20000 };

static bool is_program(const char *directory, size_t length, const char *below, char *found)
{
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%.*s/%s" PROGRAM_NAME, (int)length, directory, below);
    char inside[sizeof path + 2];
    snprintf(inside, sizeof inside, "%s/", path);
    return access(path, X_OK) == 0 && access(inside, F_OK) != 0 && realpath(path, found) != NULL;
}

/* Looks beside `file`, and in the bin directory of the prefix that it is installed in. */
static bool find_beside(const char *file, char *found)
{
    static const char *const places[] = {"", "../bin/", "../../bin/"};
    char real[PATH_MAX];
    const char *last = file != NULL && realpath(file, real) != NULL ? strrchr(real, '/') : NULL;
    for (size_t i = 0; last != NULL && i < COUNT_OF(places); i++) {
        if (is_program(real, (size_t)(last - real), places[i], found)) {
            return true;
        }
    }
    return false;
}

static bool find_on_path(char *found)
{
    for (const char *at = getenv("PATH"); at != NULL && *at != '\0';) {
        const size_t length = strcspn(at, ":");
        if (at[0] == '/' && is_program(at, length, "", found)) {
            return true;
        }
        at += length + (at[length] == ':');
    }
    return false;
}

bool daemon_program_find(const char *named, char found[PATH_MAX])
{
    char path[PATH_MAX];
    if (text_copy_trimmed(named, path, sizeof path) != NULL ||
        text_copy_trimmed(getenv("CKPTD_DAEMON"), path, sizeof path) != NULL) {
        if (realpath(path, found) == NULL) {
            memcpy(found, path, strlen(path) + 1);
        }
        return true;
    }
    static const char anchor = 0;
    Dl_info library = {0};
    dladdr(&anchor, &library);
    const bool is_shared = library.dli_fname != NULL && strstr(library.dli_fname, ".so") != NULL;
    if (is_shared && find_beside(library.dli_fname, found)) {
        return true;
    }
    return find_beside("/proc/self/exe", found) || find_on_path(found);
}

/* A session of its own keeps signals to the trainer's process group away from it. */
static int spawn(const char *program, const char *socket_path, char *const *environment,
                 int error_fd, pid_t *child)
{
    sigset_t none;
    sigset_t all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int number = posix_spawn_file_actions_adddup2(&actions, error_fd, STDERR_FILENO);
    number |= posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    number |= posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);

    char *arguments[] = {(char *)program, "--detach", "--socket", (char *)socket_path, NULL};
    if (number == 0) {
        number = posix_spawn(child, program, &actions, &attributes, arguments, environment);
    }
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return number;
}

/* Reads what the starting daemon prints, until it has detached or given up. False on a timeout. */
static bool read_first_line(int fd, char *line, size_t room)
{
    const uint64_t deadline_ms = clock_ms() + START_TIMEOUT_MS;
    size_t used = 0;
    for (uint64_t now_ms = clock_ms(); now_ms < deadline_ms; now_ms = clock_ms()) {
        struct pollfd readable = {fd, POLLIN, 0};
        if (poll(&readable, 1, (int)(deadline_ms - now_ms)) > 0) {
            const ssize_t size = read(fd, line + used, room - 1 - used);
            if (size <= 0) {
                line[strcspn(line, "\n")] = '\0';
                return true;
            }
            used += (size_t)size;
        }
    }
    return false;
}

/* `stderr_fd` is the reading end of the child's standard error. */
static ckptd_code await_detach(pid_t child, int stderr_fd, ckptd_error *error)
{
    char line[CKPTD_MESSAGE_BYTES] = {0};
    if (!read_first_line(stderr_fd, line, sizeof line)) {
        kill(child, SIGKILL);
        waitpid(child, NULL, 0);
        return error_set(error, CKPTD_ERR_DAEMON, "it hung");
    }
    /* A trainer that reaps all its children takes the status, and then the words must do. */
    int status = 0;
    const bool failed = waitpid(child, &status, 0) == child ? status != 0 : line[0] != '\0';
    if (failed) {
        return error_set(error, CKPTD_ERR_DAEMON, "%s",
                         line[0] != '\0' ? line : "it exited without a word");
    }
    return CKPTD_OK;
}

ckptd_code daemon_program_start(const char *program, const char *socket_path,
                                char *const *environment, ckptd_error *error)
{
    int pipe_fds[2] = {-1, -1};
    forkguard_begin();
    const int made = pipe2(pipe_fds, O_CLOEXEC);
    pipe_fds[1] = forkguard_end(pipe_fds[1]);
    if (made != 0) {
        return error_errno(error, errno, "starting %s", program);
    }
    pid_t child = 0;
    const int number =
        pipe_fds[1] < 0 ? errno : spawn(program, socket_path, environment, pipe_fds[1], &child);
    forkguard_close(&pipe_fds[1]);

    ckptd_code code = CKPTD_OK;
    if (number != 0) {
        code = error_errno(error, number, "starting %s", program);
    } else if (await_detach(child, pipe_fds[0], error) != CKPTD_OK) {
        code = error_prefix(error, "starting %s", program);
    }
    close(pipe_fds[0]);
    return code;
}

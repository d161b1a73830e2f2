#include "client/lib/transport/launcher.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/codec/hash.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/rlimit.h"
#include "common/util/size.h"
#include "common/util/text.h"

#define PROGRAM_NAME "ckptd"

enum { START_TIMEOUT_MS = 20000, RETRY_MS = 50, MAX_STARTS = 40 };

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

/* NULL if there is none. */
static const char *find_program(const char *named, char *found)
{
    static const char anchor = 0;
    char path[PATH_MAX];
    if (text_copy_trimmed(named, path, sizeof path) != NULL ||
        text_copy_trimmed(getenv("CKPTD_DAEMON"), path, sizeof path) != NULL) {
        if (realpath(path, found) == NULL) {
            memcpy(found, path, strlen(path) + 1);
        }
        return found;
    }
    Dl_info library = {0};
    dladdr(&anchor, &library);
    const bool shared = library.dli_fname != NULL && strstr(library.dli_fname, ".so") != NULL;
    return (shared && find_beside(library.dli_fname, found)) ||
                   find_beside("/proc/self/exe", found) || find_on_path(found)
               ? found
               : NULL;
}

static bool is_autostart_allowed(void)
{
    const char *value = getenv("CKPTD_AUTOSTART");
    bool is_on = true;
    return value == NULL || !text_parse_switch(value, &is_on) || is_on;
}

static bool copy_environment(launcher *self)
{
    size_t count = 0;
    while (environ != NULL && environ[count] != NULL) {
        count++;
    }
    self->environment = arena_alloc(&self->memory, (count + 1) * sizeof(char *));
    if (self->environment == NULL) {
        return false;
    }
    self->environment[count] = NULL;
    for (size_t i = 0; i < count; i++) {
        if ((self->environment[i] = arena_strdup(&self->memory, environ[i])) == NULL) {
            return false;
        }
    }
    return true;
}

static void aim_at(launcher *self, address place)
{
    self->place = place;
    self->missed_ms = 0;
    if (place.is_service) {
        self->log = address_log_hint(&place);
    } else {
        snprintf(self->log.text, sizeof self->log.text, "%s" ADDRESS_LOG_SUFFIX,
                 place.socket.sun_path);
    }
}

ckptd_code launcher_init(launcher *self, const char *socket_path, const char *daemon_path,
                         ckptd_error *error)
{
    *self = (launcher){.own = address_private()};
    address place;
    TRY(address_resolve(socket_path, &place, error));
    aim_at(self, place);
    self->may_start = !(place.is_service && place.is_named) && is_autostart_allowed();
    char found[PATH_MAX];
    const char *program = self->may_start ? find_program(daemon_path, found) : NULL;
    if (program != NULL && ((self->program = arena_strdup(&self->memory, program)) == NULL ||
                            !copy_environment(self))) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

/* A session of its own keeps signals to the trainer's process group away from it. */
static int spawn(const launcher *self, int error_fd, pid_t *child)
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

    char *arguments[] = {self->program, "--detach", "--socket", (char *)self->place.socket.sun_path,
                         NULL};
    if (number == 0) {
        number =
            posix_spawn(child, self->program, &actions, &attributes, arguments, self->environment);
    }
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return number;
}

/* Reads what the starting daemon says, until it has detached or given up. False on a timeout. */
static bool hear_out(int fd, char *said, size_t room)
{
    const uint64_t deadline_ms = clock_ms() + START_TIMEOUT_MS;
    size_t used = 0;
    for (uint64_t now_ms = clock_ms(); now_ms < deadline_ms; now_ms = clock_ms()) {
        struct pollfd readable = {fd, POLLIN, 0};
        if (poll(&readable, 1, (int)(deadline_ms - now_ms)) > 0) {
            const ssize_t size = read(fd, said + used, room - 1 - used);
            if (size <= 0) {
                said[strcspn(said, "\n")] = '\0';
                return true;
            }
            used += (size_t)size;
        }
    }
    return false;
}

static ckptd_code start_daemon(const launcher *self, ckptd_error *error)
{
    int pipe_fds[2] = {-1, -1};
    forkguard_begin();
    const int made = pipe2(pipe_fds, O_CLOEXEC);
    pipe_fds[1] = forkguard_end(pipe_fds[1]);
    pid_t child = 0;
    const int number = made != 0 || pipe_fds[1] < 0 ? errno : spawn(self, pipe_fds[1], &child);
    forkguard_close(&pipe_fds[1]);

    char said[CKPTD_MESSAGE_BYTES] = {0};
    const bool ended = number == 0 && hear_out(pipe_fds[0], said, sizeof said);
    if (made == 0) {
        close(pipe_fds[0]);
    }
    if (number != 0) {
        return error_errno(error, number, "starting %s", self->program);
    }
    if (!ended) {
        kill(child, SIGKILL);
    }
    /* A trainer that reaps all its children takes the status, and then the words must do. */
    int status = 0;
    const bool failed = waitpid(child, &status, 0) == child ? status != 0 : said[0] != '\0';
    if (failed || !ended) {
        return error_set(error, CKPTD_ERR_DAEMON, "starting %s: %s", self->program,
                         !ended            ? "it hung"
                         : said[0] != '\0' ? said
                                           : "it exited without a word");
    }
    return CKPTD_OK;
}

static ckptd_code connect_or_start(const launcher *self, int *fd, ckptd_error *error)
{
    if (self->place.is_private) {
        TRY(address_make_directory(&self->place, error));
    }
    /* More than one start is needed only while another daemon holds the path, coming or going. */
    for (int starts = 0;; starts++) {
        const ckptd_code code = address_connect(&self->place, true, fd, error);
        if (code != CKPTD_ERR_NOT_FOUND || starts == MAX_STARTS) {
            return code;
        }
        if (self->place.is_service) {
            return error_suffix(error, ": start its systemd socket unit, and see %s",
                                self->log.text);
        }
        if (!self->may_start) {
            return error_suffix(error, ", and CKPTD_AUTOSTART forbids starting one");
        }
        if (self->program == NULL) {
            return error_suffix(error, ", and there is no `ckptd` program beside the library or on "
                                       "$PATH: set CKPTD_DAEMON to its path");
        }
        if (starts > 0) {
            clock_sleep_ms(RETRY_MS);
        }
        TRY(start_daemon(self, error));
    }
}

ckptd_code launcher_connect(launcher *self, int *fd, ckptd_error *error)
{
    const ckptd_code code = connect_or_start(self, fd, error);
    if (code != CKPTD_ERR_NOT_FOUND || !self->place.is_service) {
        self->missed_ms = 0;
    } else if (self->missed_ms == 0) {
        self->missed_ms = clock_ms();
    }
    if (code != CKPTD_OK && code != CKPTD_ERR_DENIED) {
        error->code = CKPTD_ERR_DAEMON;
        return CKPTD_ERR_DAEMON;
    }
    return code;
}

bool launcher_connect_own(const launcher *self, uint64_t patience_ms, int *fd, ckptd_error *error)
{
    if (self->program == NULL || self->missed_ms == 0 ||
        clock_ms() - self->missed_ms < patience_ms) {
        return false;
    }
    launcher trial = *self;
    launcher_leave_service(&trial);
    ckptd_error cause;
    if (connect_or_start(&trial, fd, &cause) != CKPTD_OK) {
        error_format_suffix(error, "; a daemon of this job's own failed too: %s", cause.message);
        return false;
    }
    return true;
}

void launcher_leave_service(launcher *self)
{
    aim_at(self, self->own);
}

bool launcher_move_aside(launcher *self)
{
    const rlimit_set limits = rlimit_of_process();
    address aside = self->place;
    const size_t room = sizeof aside.socket.sun_path;
    if ((size_t)snprintf(aside.socket.sun_path, room, "%s-%.8s.sock", self->place.socket.sun_path,
                         hash_to_text(hash_bytes(&limits, sizeof limits)).text) >= room) {
        return false;
    }
    aim_at(self, aside);
    return true;
}

void launcher_free(launcher *self)
{
    arena_free(&self->memory);
}

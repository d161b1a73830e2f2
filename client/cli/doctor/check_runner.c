#include "client/cli/doctor/check_runner.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/ui/signals.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/size.h"
#include "common/util/text.h"

/* After this, the clean-up goes on by itself. */
enum { CLEAN_UP_PATIENCE_MS = 2000 };

_Static_assert(sizeof(finding) <= PIPE_BUF, "a finding must pass through the pipe in one piece");

static void send_finding(const exam *self, finding *found)
{
    memcpy(found->check, self->check, sizeof found->check);
    while (write(self->fd, found, sizeof *found) < 0 && errno == EINTR) {
    }
}

void check_runner_step(exam *self, const char *check, const char *doing)
{
    finding step = {.is_step = true};
    snprintf(self->check, sizeof self->check, "%s", check);
    snprintf(step.text, sizeof step.text, "%s", doing);
    send_finding(self, &step);
}

void check_runner_report(const exam *self, grade verdict, const char *fix, const char *format, ...)
{
    finding found = {.verdict = verdict};
    va_list values;
    va_start(values, format);
    vsnprintf(found.text, sizeof found.text, format, values);
    va_end(values);
    snprintf(found.fix, sizeof found.fix, "%s", fix != NULL ? fix : "");
    send_finding(self, &found);
}

/* It lets go of the standard streams, or one that is stuck would keep a pipeline waiting. */
static _Noreturn void work(exam *self, const check_runner_group *group)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    self->fd = fcntl(self->fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    const int null_fd = open("/dev/null", O_RDWR);
    for (int fd = 0; null_fd >= 0 && fd <= STDERR_FILENO; fd++) {
        dup2(null_fd, fd);
    }
    group->run(self);
    _exit(0);
}

typedef struct session {
    int fd;
    finding step; /* the last one */
    void (*take)(void *context, const finding *found);
    void *context;
} session;

/* Returns whether every writer has gone. With `heeds_signals`, a signal ends the wait. */
static bool listen_for(session *talk, uint64_t timeout_ms, bool heeds_signals)
{
    for (uint64_t heard_ms = clock_ms(); clock_ms() - heard_ms < timeout_ms;) {
        if (heeds_signals && signals_interrupted(NULL)) {
            return false;
        }
        struct pollfd readable = {talk->fd, POLLIN, 0};
        finding found;
        if (poll(&readable, 1, HOOKS_POLL_MS) <= 0) {
            continue;
        }
        if (read(talk->fd, &found, sizeof found) != (ssize_t)sizeof found) {
            return true;
        }
        heard_ms = clock_ms();
        if (found.is_step) {
            talk->step = found;
        }
        talk->take(talk->context, &found);
    }
    return false;
}

static void blame_step(const session *talk, const char *what, const char *detail, const char *fix)
{
    finding found = {.verdict = GRADE_FAULT};
    memcpy(found.check, talk->step.check, sizeof found.check);
    snprintf(found.text, sizeof found.text, "%s %s while %.200s", what, detail, talk->step.text);
    snprintf(found.fix, sizeof found.fix, "%s", fix);
    talk->take(talk->context, &found);
}

static void supervise(session *talk, pid_t worker, const check_runner_group *group,
                      uint64_t timeout_ms)
{
    int status = 0;
    if (listen_for(talk, timeout_ms, true)) {
        if (waitpid(worker, &status, 0) == worker && status != 0 && !signals_interrupted(NULL)) {
            blame_step(talk, "the check ended:",
                       WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "Failed",
                       "look in the kernel's log for the OOM killer or a driver's fault");
        }
        return;
    }
    kill(worker, SIGKILL);
    if (!signals_interrupted(NULL)) {
        blame_step(talk, "no answer for", text_duration(timeout_ms).text, group->fix_for_hang);
    }
    listen_for(talk, size_min(timeout_ms + HOOKS_POLL_MS, CLEAN_UP_PATIENCE_MS), false);
    waitpid(worker, &status, WNOHANG);
}

void check_runner_run(exam *self, const check_runner_group *group,
                      void (*take)(void *context, const finding *found), void *context)
{
    session talk = {.step.text = "starting the check", .take = take, .context = context};
    snprintf(talk.step.check, sizeof talk.step.check, "%s", group->name);
    signal(SIGCHLD, SIG_DFL); /* if it is ignored, exit statuses are lost */
    int ends[2] = {-1, -1};
    const pid_t worker = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (worker == 0) {
        close(ends[0]);
        self->fd = ends[1];
        work(self, group);
    }
    if (worker < 0) {
        blame_step(&talk, "failed:", strerror(errno), "raise `ulimit -u` and `ulimit -n`");
    }
    if (ends[0] >= 0) {
        close(ends[1]);
        talk.fd = ends[0];
        if (worker > 0) {
            supervise(&talk, worker, group, self->timeout_ms);
        }
        close(ends[0]);
    }
}

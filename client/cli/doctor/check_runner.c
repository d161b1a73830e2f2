/* The parent forks a worker for the group, and reads its steps and findings from a pipe. The pipe
 * ends once the worker, and the process that removes its files, have both exited.
 *
 * If nothing comes for a timeout, the worker is killed, and its last step is reported as a fault.
 * So is a crash. A worker that is stuck in the kernel cannot be killed, and is not waited for. */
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
enum { CLEAN_UP_TIMEOUT_MS = 2000 };

_Static_assert(sizeof(finding) <= PIPE_BUF, "a finding must pass through the pipe in one piece");

static void send_finding(const check_context *self, finding *found)
{
    memcpy(found->check, self->check, sizeof found->check);
    while (write(self->fd, found, sizeof *found) < 0 && errno == EINTR) {
    }
}

void check_runner_step(check_context *self, const char *check, const char *doing)
{
    finding step = {.is_step = true};
    snprintf(self->check, sizeof self->check, "%s", check);
    snprintf(step.text, sizeof step.text, "%s", doing);
    send_finding(self, &step);
}

void check_runner_report(const check_context *self, grade severity, const char *fix,
                         const char *format, ...)
{
    finding found = {.severity = severity};
    va_list values;
    va_start(values, format);
    vsnprintf(found.text, sizeof found.text, format, values);
    va_end(values);
    snprintf(found.fix, sizeof found.fix, "%s", fix != NULL ? fix : "");
    send_finding(self, &found);
}

/* It lets go of the standard streams, or one that is stuck would keep a pipeline waiting. */
static _Noreturn void run_worker(check_context *self, const check_group *group)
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

typedef struct supervisor {
    int fd;
    finding step; /* the last one */
    void (*on_finding)(void *context, const finding *found);
    void *context;
} supervisor;

/* Returns whether every writer has gone. With `stops_on_signal`, a signal ends the wait. */
static bool read_findings(supervisor *parent, uint64_t timeout_ms, bool stops_on_signal)
{
    for (uint64_t last_read_ms = clock_ms(); clock_ms() - last_read_ms < timeout_ms;) {
        if (stops_on_signal && signals_interrupted(NULL)) {
            return false;
        }
        struct pollfd readable = {parent->fd, POLLIN, 0};
        finding found;
        if (poll(&readable, 1, HOOKS_POLL_MS) <= 0) {
            continue;
        }
        if (read(parent->fd, &found, sizeof found) != (ssize_t)sizeof found) {
            return true;
        }
        last_read_ms = clock_ms();
        if (found.is_step) {
            parent->step = found;
        }
        parent->on_finding(parent->context, &found);
    }
    return false;
}

static void report_failed_step(const supervisor *parent, const char *what, const char *detail,
                               const char *fix)
{
    finding found = {.severity = GRADE_FAULT};
    memcpy(found.check, parent->step.check, sizeof found.check);
    snprintf(found.text, sizeof found.text, "%s %s while %.200s", what, detail, parent->step.text);
    snprintf(found.fix, sizeof found.fix, "%s", fix);
    parent->on_finding(parent->context, &found);
}

static void supervise(supervisor *parent, pid_t worker, const check_group *group,
                      uint64_t timeout_ms)
{
    int status = 0;
    if (read_findings(parent, timeout_ms, true)) {
        if (waitpid(worker, &status, 0) == worker && status != 0 && !signals_interrupted(NULL)) {
            report_failed_step(parent, "the check ended:",
                               WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "Failed",
                               "look in the kernel's log for the OOM killer or a driver's fault");
        }
        return;
    }
    kill(worker, SIGKILL);
    if (!signals_interrupted(NULL)) {
        report_failed_step(parent, "no answer for", text_duration(timeout_ms).text,
                           group->fix_for_hang);
    }
    read_findings(parent, size_min(timeout_ms + HOOKS_POLL_MS, CLEAN_UP_TIMEOUT_MS), false);
    waitpid(worker, &status, WNOHANG);
}

void check_runner_run(check_context *self, const check_group *group,
                      void (*on_finding)(void *context, const finding *found), void *context)
{
    supervisor parent = {
        .step.text = "starting the check", .on_finding = on_finding, .context = context};
    snprintf(parent.step.check, sizeof parent.step.check, "%s", group->name);
    signal(SIGCHLD, SIG_DFL); /* if it is ignored, exit statuses are lost */
    int ends[2] = {-1, -1};
    const pid_t worker = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (worker == 0) {
        close(ends[0]);
        self->fd = ends[1];
        run_worker(self, group);
    }
    if (worker < 0) {
        report_failed_step(&parent, "failed:", strerror(errno),
                           "raise `ulimit -u` and `ulimit -n`");
    }
    if (ends[0] >= 0) {
        close(ends[1]);
        parent.fd = ends[0];
        if (worker > 0) {
            supervise(&parent, worker, group, self->timeout_ms);
        }
        close(ends[0]);
    }
}

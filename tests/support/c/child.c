#include "tests/support/c/child.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/c/job.h"
#include "tests/support/c/tamper.h"

pid_t child_start(const char *log, const char *const *arguments)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC,
                                     0600);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    pid_t pid = 0;
    const int number =
        posix_spawn(&pid, arguments[0], &actions, NULL, (char *const *)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    cr_assert_eq(number, 0, "starting %s: %s", arguments[0], strerror(number));
    return pid;
}

void child_expect(const char *const *arguments, int exit_code, const char *words)
{
    const int status = fixture_signal(child_start("child.log", arguments), 0);
    buffer output = tamper_read("child.log");
    cr_assert(WIFEXITED(status) && WEXITSTATUS(status) == exit_code, "status 0x%x: %s", status,
              output.data);
    MUST_HOLD(output.data, words);
    buffer_free(&output);
}

void child_expect_killed(const char *const *arguments)
{
    const int status = fixture_signal(child_start("child.log", arguments), 0);
    buffer output = tamper_read("child.log");
    cr_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "status 0x%x: %s", status,
              output.data);
    buffer_free(&output);
}

pid_t child_start_until(const char *const *arguments, const char *words)
{
    const pid_t pid = child_start("running.log", arguments);
    EVENTUALLY(tamper_holds("running.log", words));
    return pid;
}

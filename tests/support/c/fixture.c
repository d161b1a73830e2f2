#include "tests/support/c/fixture.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/json.h"

ckptd_error fixture_error;
char fixture_warnings[16384];

static char root[64];
static char socket_path[96];

void fixture_begin(void)
{
    snprintf(root, sizeof root, "/tmp/ckptd-test-XXXXXX");
    cr_assert_not_null(mkdtemp(root));
    cr_assert_eq(chdir(root), 0);
    snprintf(socket_path, sizeof socket_path, "%s/sock", root);
    setenv("CKPTD_SOCKET", socket_path, 1);
    setenv("CKPTD_DAEMON", CKPTD_DAEMON_PATH, 1);
    setenv("CKPTD_IDLE_EXIT", "20s", 1); /* in case the test crashes */
    unsetenv("CKPTD_AUTOSTART");
    unsetenv("CKPTD_MEMORY");
    unsetenv("CKPTD_HOLD");
    /* Daemons that detach become this process's children, so they can be found and waited for. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

const char *fixture_socket(void)
{
    return socket_path;
}

int fixture_signal(pid_t pid, int number)
{
    cr_assert_gt(pid, 0);
    cr_assert_eq(kill(pid, number), 0);
    int status = 0;
    /* A stop is left for fixture_end to find. */
    siginfo_t stopped;
    while ((number == SIGSTOP ? waitid(P_PID, (id_t)pid, &stopped, WSTOPPED | WNOWAIT)
                              : waitpid(pid, &status, number == SIGCONT ? WCONTINUED : 0)) < 0 &&
           errno == EINTR) {
    }
    return status;
}

pid_t fixture_daemon_pid(void)
{
    char *reply = NULL;
    ckptd_error error;
    if (ckptd_query(socket_path, "{\"op\":\"status\"}", 30000, &reply, &error) != CKPTD_OK) {
        return 0;
    }
    cJSON *parsed = cJSON_Parse(reply);
    const pid_t pid = (pid_t)cJSON_GetNumberValue(json_find(parsed, "pid"));
    cJSON_Delete(parsed);
    free(reply);
    return pid;
}

bool fixture_status_has(const char *words)
{
    char *reply = NULL;
    ckptd_error error;
    const bool found =
        ckptd_query(socket_path, "{\"op\":\"status\"}", 30000, &reply, &error) == CKPTD_OK &&
        strstr(reply, words) != NULL;
    free(reply);
    return found;
}

pid_t fixture_start_daemon(const char *program, ...)
{
    char *arguments[16] = {(char *)(program != NULL ? program : CKPTD_DAEMON_PATH)};
    va_list flags;
    va_start(flags, program);
    for (size_t i = 1; i < 15 && (arguments[i] = va_arg(flags, char *)) != NULL; i++) {
    }
    va_end(flags);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "sock.log",
                                     O_WRONLY | O_CREAT | O_APPEND, 0600);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    pid_t pid = 0;
    cr_assert_eq(posix_spawn(&pid, arguments[0], &actions, NULL, arguments, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    while (fixture_daemon_pid() != pid) {
        int status = 0;
        cr_assert_eq(waitpid(pid, &status, WNOHANG), 0, "the daemon exited with 0x%x", status);
        clock_sleep_ms(1);
    }
    return pid;
}

static int remove_item(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status;
    (void)kind;
    (void)walk;
    return remove(path);
}

void fixture_end(void)
{
    /* A test that failed may have left its daemon stopped. */
    siginfo_t stopped = {0};
    while (waitid(P_ALL, 0, &stopped, WSTOPPED | WNOHANG) == 0 && stopped.si_pid != 0) {
        kill(stopped.si_pid, SIGCONT);
        stopped.si_pid = 0;
    }
    const pid_t pid = fixture_daemon_pid();
    const int status = pid != 0 ? fixture_signal(pid, SIGTERM) : 0;
    nftw(root, remove_item, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    if (status != 0) {
        fprintf(stderr, "the daemon ended with status 0x%x\n", status);
        abort();
    }
}

static void gather_warning(void *user, const char *message)
{
    (void)user;
    const size_t used = strlen(fixture_warnings);
    snprintf(fixture_warnings + used, sizeof fixture_warnings - used, "%s\n", message);
}

ckptd_hooks fixture_hooks(void)
{
    return (ckptd_hooks){.warn = gather_warning};
}

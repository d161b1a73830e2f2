#include "client/cli/doctor/temp_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/token.h"

#define TEMP_PREFIX ".ckptd-doctor-"

enum { REMOVAL_TRIES = 10, RETRY_MS = 50 };

/* NFS keeps a file under another name until the dying worker has closed it, hence the retries. */
static _Noreturn void run_cleaner(check_context *self, int pipe_fd, const folder *parent,
                                  const char *name)
{
    setsid();
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    for (char byte = 0; read(pipe_fd, &byte, 1) < 0 && errno == EINTR;) {
    }
    snprintf(self->check, sizeof self->check, "clean-up");
    ckptd_error error;
    for (int tries = 1; folder_remove(parent, name, &error) != CKPTD_OK; tries++) {
        if (tries == REMOVAL_TRIES) {
            check_runner_report(self, GRADE_WARNING,
                                "remove that folder, and check that old checkpoints can be pruned",
                                "%s/%s is left behind: %s", parent->path, name, error.message);
            break;
        }
        clock_sleep_ms(RETRY_MS);
    }
    _exit(0);
}

ckptd_code temp_dir_make(check_context *self, const folder *parent, folder *temp,
                         ckptd_error *error)
{
    char name[sizeof TEMP_PREFIX + TOKEN_LENGTH];
    snprintf(name, sizeof name, TEMP_PREFIX "%s", token_make().text);
    int pipe_fds[2];
    const pid_t cleaner = pipe2(pipe_fds, O_CLOEXEC) == 0 ? fork() : -1;
    if (cleaner < 0) {
        return error_errno(error, errno, "starting the process that cleans up");
    }
    if (cleaner == 0) {
        close(pipe_fds[1]);
        run_cleaner(self, pipe_fds[0], parent, name);
    }
    close(pipe_fds[0]);
    const ckptd_code code = folder_make_in(parent, name, temp, NULL, error);
    struct stat status;
    ckptd_error ignored;
    if (code != CKPTD_OK && folder_stat(parent, name, &status, &ignored) != CKPTD_OK) {
        kill(cleaner, SIGKILL); /* on a read-only filesystem, even removing nothing fails */
    }
    return code;
}

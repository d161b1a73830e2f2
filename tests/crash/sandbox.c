#include "tests/crash/sandbox.h"

#include <errno.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "tests/crash/wrapper.h"

enum { TRAINER_LIMIT_S = 120 };

static sandbox_path top;

sandbox_path sandbox_join(const char *folder, const char *name)
{
    sandbox_path path;
    snprintf(path.text, sizeof path.text, "%.3000s/%.1000s", folder, name);
    return path;
}

static int remove_below_top(const char *path, const struct stat *status, int type, struct FTW *at)
{
    (void)status;
    (void)type;
    return at->level == 0 || remove(path) == 0 || errno == ENOENT ? 0 : -1;
}

static bool empty_folder(const char *path)
{
    return nftw(path, remove_below_top, 16, FTW_DEPTH | FTW_PHYS) == 0;
}

bool sandbox_empty_disk(void)
{
    EXPECT(empty_folder(SANDBOX_DISK), "emptying the disk: %s", strerror(errno));
    return true;
}

/* Syncs are modelled, so the sweeps lose nothing by running in memory, and are much quicker. */
static bool make_top(bool on_real_disk)
{
    const char *temporary = getenv("TMPDIR");
    temporary = temporary != NULL && temporary[0] == '/' ? temporary : "/tmp";
    top = sandbox_join(!on_real_disk && access("/dev/shm", W_OK) == 0 ? "/dev/shm" : temporary,
                       "ckptd-faults-XXXXXX");
    return mkdtemp(top.text) != NULL && chdir(top.text) == 0 && mkdir(SANDBOX_DISK, 0700) == 0;
}

bool sandbox_open(const char *daemon_path, bool on_real_disk)
{
    if (!make_top(on_real_disk) || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) {
        perror(top.text);
        return false;
    }
    setenv(CONTROL_VARIABLE, sandbox_join(top.text, "control").text, 1);
    setenv("CKPTD_SOCKET", sandbox_join(top.text, "sock").text, 1);
    setenv("CKPTD_DAEMON", daemon_path, 1);
    setenv("CKPTD_AUTOSTART", "1", 1);
    unsetenv("CKPTD_MEMORY");
    control_map("control");
    wrapper_publish_all();
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    return pthread_mutex_init(&shared->mutex, &attributes) == 0;
}

bool sandbox_close(void)
{
    sandbox_heal();
    const bool ended_well = sandbox_reap_daemons(shared->complaint[0] == '\0' ? SIGTERM : SIGKILL);
    if (getenv("FAULTS_KEEP") != NULL) {
        printf("kept %s\n", top.text);
        return ended_well;
    }
    EXPECT(empty_folder(top.text) && rmdir(top.text) == 0, "cannot remove %s", top.text);
    return ended_well;
}

bool sandbox_reset(void)
{
    sandbox_heal();
    PASS(sandbox_empty_disk());
    struct stat status;
    EXPECT(stat(SANDBOX_DISK, &status) == 0, "the disk is gone");
    memset(&shared->promised, 0, sizeof shared->promised);
    shared->log.count = 0;
    shared->log.data_bytes = 0;
    shared->log.node_count = 1;
    shared->log.inodes[0] = status.st_ino;
    shared->planned = (fault){0};
    return true;
}

void sandbox_arm(side where, const fault *planned, uint64_t at)
{
    shared->planned = *planned;
    shared->planned.at = at;
    shared->calls = shared->hits = 0;
    shared->armed = where;
}

void sandbox_heal(void)
{
    shared->armed = SIDE_NONE;
}

bool sandbox_start_trainer(bool (*life)(void))
{
    fflush(NULL);
    shared->stop_asked = false;
    const pid_t child = fork();
    EXPECT(child >= 0, "fork: %s", strerror(errno));
    if (child == 0) {
        shared->trainer = getpid();
        alarm(TRAINER_LIMIT_S);
        exit(life() ? 0 : 1);
    }
    shared->trainer = child;
    return true;
}

static bool ended_as_meant(int status)
{
    return status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

bool sandbox_await_trainer(void)
{
    const pid_t child = shared->trainer;
    siginfo_t ended;
    waitid(P_PID, (id_t)child, &ended, WEXITED | WNOWAIT);
    shared->trainer = 0; /* while the id cannot yet be anyone else's */
    int status = 0;
    EXPECT(waitpid(child, &status, 0) == child && ended_as_meant(status),
           "the trainer ended with wait status %#x", status);
    return shared->complaint[0] == '\0';
}

bool sandbox_run_trainer(bool (*life)(void))
{
    return sandbox_start_trainer(life) && sandbox_await_trainer();
}

static bool reap_daemon(_Atomic pid_t *entry, int signal_number)
{
    const pid_t daemon = *entry;
    int status = 0;
    kill(daemon, signal_number);
    pid_t reaped = 0;
    /* It is not the driver's child until the process that detached it has gone. */
    while ((reaped = waitpid(daemon, &status, signal_number == 0 ? WNOHANG : 0)) < 0 &&
           kill(daemon, 0) == 0) {
        clock_sleep_ms(1);
    }
    if (reaped != 0) {
        *entry = 0;
    }
    EXPECT(ended_as_meant(status), "a daemon ended with wait status %#x", status);
    return true;
}

bool sandbox_reap_daemons(int signal_number)
{
    bool well = true;
    for (size_t i = 0; i < MAX_DAEMONS; i++) {
        well &= shared->daemons[i] == 0 || reap_daemon(&shared->daemons[i], signal_number);
    }
    return well;
}

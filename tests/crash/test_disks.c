/* A disk that is really full, and a folder that hangs. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "tests/crash/checker.h"
#include "tests/crash/job.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/tests.h"

#define BALLAST SANDBOX_DISK "/ballast"
#define HUNG_RUN SANDBOX_DISK "/hung"

enum { PAGE_BYTES = 4096, LARGE_STEP = 9, SHORT_TIMEOUT_MS = 300 };

static ckptd_code save_and_wait(ckptd *handle, int64_t step, ckptd_error *error)
{
    ckptd_ticket ticket = 0;
    const ckptd_code code = job_save(handle, step, JOB_BEST, &ticket, error);
    return code == CKPTD_OK ? job_wait(handle, step, ticket, error) : code;
}

static bool write_text(const char *path, const char *text)
{
    const int fd = open(path, O_WRONLY);
    return fd >= 0 && write(fd, text, strlen(text)) > 0 && close(fd) == 0;
}

static bool enter_own_namespace(void)
{
    char users[40];
    char groups[40];
    snprintf(users, sizeof users, "%u %u 1", getuid(), getuid());
    snprintf(groups, sizeof groups, "%u %u 1", getgid(), getgid());
    const bool entered =
        unshare(CLONE_NEWNS) == 0 ||
        (unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && write_text("/proc/self/uid_map", users) &&
         write_text("/proc/self/setgroups", "deny") && write_text("/proc/self/gid_map", groups));
    return entered && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0;
}

static bool leave_room(off_t room_bytes)
{
    static const char page[16 * PAGE_BYTES];
    const int fd = open(BALLAST, O_WRONLY | O_CREAT | O_APPEND, 0600);
    EXPECT(fd >= 0, "making the ballast: %s", strerror(errno));
    while (write(fd, page, sizeof page) > 0) {
    }
    EXPECT(errno == ENOSPC && ftruncate(fd, lseek(fd, 0, SEEK_END) - room_bytes) == 0 &&
               close(fd) == 0,
           "filling the disk: %s", strerror(errno));
    return true;
}

static bool check_refusal(const ckptd_error *error, const char *needed)
{
    EXPECT(error->code == CKPTD_ERR_NO_SPACE && strstr(error->message, SANDBOX_RUN "/") != NULL &&
               strcasestr(error->message, "no space left") != NULL &&
               strstr(error->message, needed) != NULL && strstr(error->message, " free") != NULL,
           "the path, cause or size is missing: %s", error->message);
    return checker_finds_no_leftovers(SANDBOX_RUN);
}

static bool reopen(ckptd **handle, int64_t newest)
{
    ckptd_error error;
    int64_t step = 0;
    EXPECT(ckptd_close(*handle, &error) == CKPTD_OK &&
               job_open(SANDBOX_RUN, JOB_TIMEOUT_MS, handle, &error) == CKPTD_OK &&
               job_restore(*handle, &step, &error) == CKPTD_OK,
           "opening the run on a full disk: %s", error.message);
    EXPECT(step == newest, "step %" PRId64 " was restored, not %" PRId64, step, newest);
    return true;
}

/* The room grows by a page at a time, so that each file of the save is the one to fail. */
static bool fill_disk(void)
{
    ckptd_error error;
    ckptd *handle = NULL;
    PASS(reopen(&handle, 0));
    EXPECT(save_and_wait(handle, 1, &error) == CKPTD_OK &&
               save_and_wait(handle, 2, &error) == CKPTD_OK,
           "%s", error.message);
    off_t pages = 0;
    for (;; pages++) {
        PASS(leave_room(0) && reopen(&handle, 2) && leave_room(pages * PAGE_BYTES));
        if (save_and_wait(handle, 3, &error) == CKPTD_OK) {
            break;
        }
        PASS(check_refusal(&error, "needs up to 3.1 KiB"));
    }
    EXPECT(pages > 0, "a save fitted on a full disk");
    PASS(leave_room(5 << 20));
    EXPECT(save_and_wait(handle, LARGE_STEP, &error) != CKPTD_OK, "10 MiB fitted in 5");
    PASS(check_refusal(&error, "needs up to 10.0 MiB"));
    printf("full disk: %jd refusals, such as: %s\n", (intmax_t)pages + 1, error.message);
    unlink(BALLAST);
    EXPECT(save_and_wait(handle, LARGE_STEP, &error) == CKPTD_OK &&
               ckptd_close(handle, &error) == CKPTD_OK,
           "once there was room: %s", error.message);
    return true;
}

bool test_full_disk(void)
{
    if (!enter_own_namespace() || mount("ckptd-test", SANDBOX_DISK, "tmpfs", 0, "size=24m") != 0) {
        printf("[SKIP] full_disk: cannot mount a private tmpfs: %s\n", strerror(errno));
        return true;
    }
    const bool fine = sandbox_run_trainer(fill_disk) && checker_run(SANDBOX_RUN);
    EXPECT(umount2(SANDBOX_DISK, MNT_DETACH) == 0, "unmounting: %s", strerror(errno));
    return fine;
}

static bool others_go_on(void)
{
    ckptd_error error;
    ckptd *other = NULL;
    char *reply = NULL;
    EXPECT(job_open(SANDBOX_RUN, JOB_TIMEOUT_MS, &other, &error) == CKPTD_OK &&
               save_and_wait(other, LARGE_STEP, &error) == CKPTD_OK &&
               ckptd_close(other, &error) == CKPTD_OK &&
               ckptd_query(NULL, "{\"op\":\"status\"}", JOB_TIMEOUT_MS, &reply, &error) == CKPTD_OK,
           "beside a hung run: %s", error.message);
    free(reply);
    return true;
}

static bool save_beside_hang(void)
{
    ckptd_error error;
    ckptd *hung = NULL;
    ckptd_ticket ticket = 0;
    EXPECT(job_open(HUNG_RUN, JOB_TIMEOUT_MS, &hung, &error) == CKPTD_OK &&
               job_save(hung, LARGE_STEP, JOB_BEST, &ticket, &error) == CKPTD_OK,
           "%s", error.message);
    while (shared->hits == 0 && ckptd_save_state(hung, ticket) < CKPTD_DURABLE) {
        clock_sleep_ms(1);
    }
    PASS(others_go_on());
    sandbox_heal();
    EXPECT(ckptd_close(hung, &error) == CKPTD_OK, "after the hang: %s", error.message);
    return true;
}

static bool time_out_on_hang(void)
{
    ckptd_error error;
    ckptd *hung = NULL;
    EXPECT(job_open(HUNG_RUN, SHORT_TIMEOUT_MS, &hung, &error) == CKPTD_OK, "%s", error.message);
    EXPECT(save_and_wait(hung, 1, &error) == CKPTD_ERR_TIMEOUT &&
               strstr(error.message, HUNG_RUN) != NULL,
           "a wait for a hung run did not time out and name it");
    EXPECT(ckptd_close(hung, &error) == CKPTD_ERR_TIMEOUT, "close hid the unfinished save");
    return others_go_on();
}

bool test_hung_folder(void)
{
    static const fault hang = {"", CALL_STORAGE, EFFECT_HANG, 0, true, 0};
    uint64_t cases = 0;
    for (uint64_t at = 1; at == 1 || shared->hits > 0; at += effort_stride(11)) {
        PASS(sandbox_reset());
        sandbox_arm(SIDE_DAEMON, &hang, at);
        PASS(sandbox_run_trainer(save_beside_hang) && checker_run(HUNG_RUN));
        cases += shared->hits > 0;
    }
    printf("hung folder: %" PRIu64 " cases\n", cases);
    EXPECT(cases > 0, "nothing hung");
    PASS(sandbox_reset());
    sandbox_arm(SIDE_DAEMON, &hang, 1);
    return sandbox_run_trainer(time_out_on_hang);
}

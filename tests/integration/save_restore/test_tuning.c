/* The settings for workers, CPUs and the rate of writing. */
#include <glob.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/size.h"
#include "tests/support/c/job.h"
#include "tests/support/c/tamper.h"

TestSuite(tuning, .init = fixture_begin, .fini = fixture_end, .timeout = TEST_LIMIT_S);

/* Counts the daemon's threads whose name starts so, and whose status holds `words`. */
static size_t count_threads(pid_t pid, const char *name, const char *words)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/status", pid);
    char named[64];
    snprintf(named, sizeof named, "Name:\t%s", name);
    glob_t found;
    cr_assert_eq(glob(pattern, 0, NULL, &found), 0);
    size_t count = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        count += tamper_holds(found.gl_pathv[i], named) && tamper_holds(found.gl_pathv[i], words);
    }
    globfree(&found);
    return count;
}

Test(tuning, workers_bring_io_threads_with_them)
{
    const pid_t pid = fixture_start_daemon(NULL, "--workers", "7", NULL);
    test_state state = state_small();
    state_add_large(&state);
    ckptd *handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    cr_assert(fixture_status_has("\"workers\":7"));
    cr_assert_eq(count_threads(pid, "ckptd-encode", ""), 7);
    cr_assert_eq(count_threads(pid, "ckptd-io", ""), 7);
    job_close(handle);
    job_expect_run("run", &state, "1");
    state_free(&state);
}

Test(tuning, every_thread_keeps_to_the_cpus)
{
    char text[64];
    const int cpu = sched_getcpu();
    snprintf(text, sizeof text, "%d,%d-%d", cpu, cpu, cpu);
    setenv("CKPTD_CPUS", text, 1);
    test_state state = state_small();
    ckptd *handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    const pid_t pid = fixture_daemon_pid();
    snprintf(text, sizeof text, "Cpus_allowed_list:\t%d\n", cpu);
    /* A sanitizer's own thread has the program's plain name, and is not moved. */
    cr_assert_eq(count_threads(pid, "ckptd-", text), count_threads(pid, "ckptd-", ""));
    cr_assert_eq(count_threads(pid, "ckptd-encode", text), 1);
    cr_assert_geq(count_threads(pid, "ckptd\n", text), 1);
    cr_assert(fixture_status_has("\"workers\":1,"));
    job_close(handle);
    state_free(&state);
}

static int check_status(const char *flag)
{
    const pid_t pid = fork();
    if (pid == 0) {
        execl(CKPTD_DAEMON_PATH, "ckptd", "--check", flag, (char *)NULL);
        _exit(127);
    }
    int status = 0;
    cr_assert_eq(waitpid(pid, &status, 0), pid);
    return WEXITSTATUS(status);
}

Test(tuning, wrong_values_are_refused)
{
    static const char *const wrong[] = {"--workers=0",      "--workers=65",      "--workers=2x",
                                        "--cpus=",          "--cpus=1-0",        "--cpus=0,",
                                        "--cpus=0-99999",   "--cpus=1023",       "--write-rate=100",
                                        "--write-rate=50%", "--write-rate=fast", "--links=2",
                                        "--link-check=x"};
    static const char *const right[] = {"--workers=64",         "--cpus=0-1023", "--write-rate=0",
                                        "--write-rate=1.5GB/s", "--links=off",   "--links=1",
                                        "--link-check=0"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        cr_assert_eq(check_status(wrong[i]), 2, "%s", wrong[i]);
    }
    for (size_t i = 0; i < COUNT_OF(right); i++) {
        cr_assert_eq(check_status(right[i]), 0, "%s", right[i]);
    }
}

/* Each rank's one write takes longer than the timeout, which the other rank keeps too. */
Test(tuning, the_rate_is_shared_and_waiting_for_it_is_progress)
{
    fixture_start_daemon(NULL, "--write-rate", "1M", NULL);
    test_state state = {0};
    state_add(&state, "noise", CKPTD_UINT8, 1280 * KIB);
    ckptd_options options = job_options();
    options.codec = CKPTD_CODEC_NONE;
    options.timeout_ms = 1000;
    options.world_size = 2;
    ckptd *first = job_open("run", &options);
    options.rank = 1;
    options.epoch = ckptd_epoch(first);
    ckptd *second = job_open("run", &options);
    const uint64_t began_ms = clock_ms();
    job_save(first, &state, 1);
    job_save(second, &state, 1);
    job_wait(first);
    job_wait(second);
    cr_assert_geq(clock_ms() - began_ms, 2500);
    job_close(second);
    job_close(first);
    MUST(job_verify("run"));
    state_free(&state);
}

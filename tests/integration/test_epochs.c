/* One job at a time writes a run; a killed job's last save counts; a stale one changes nothing. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/child.h"
#include "tests/support/job.h"
#include "tests/support/peer.h"

static test_state state;

static void begin(void)
{
    fixture_begin();
    state = state_small();
}

static void end(void)
{
    state_free(&state);
    fixture_end();
}

TestSuite(epochs, .init = begin, .fini = end, .timeout = 300);

static void save_and_die(const char *step)
{
    const pid_t pid = child_start("trainer.log", COMMAND(TRAINER_PATH, "run", step, "die"));
    const int status = fixture_signal(pid, 0);
    cr_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "status 0x%x", status);
}

Test(epochs, a_trainer_killed_right_after_save_resumes_from_that_step)
{
    static const char *const steps[] = {"1", "2", "3", "4", "5"};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        save_and_die(steps[i]);
        ckptd *handle = job_open("run", NULL);
        job_expect_latest(handle, &state, (int64_t)i + 1);
        cr_assert_eq(job_stats(handle).epoch, 2 * i + 2);
        job_close(handle);
    }
}

static int resume_daemon(void *pid)
{
    kill(*(pid_t *)pid, SIGCONT);
    return 0;
}

Test(epochs, opening_waits_for_a_save_that_the_daemon_has_not_even_read)
{
    pid_t daemon_pid = fixture_start_daemon(NULL, NULL);
    peer dying;
    peer_connect(&dying);
    MUST(peer_open_run(&dying, "run"));
    fixture_signal(daemon_pid, SIGSTOP);
    state_fill(&state, 7);
    const peer_slot slot = peer_make_slot(&state, true);
    peer_send_save(&dying, 7, &slot);
    close(slot.fd);
    peer_close(&dying);

    ckptd_options options = job_options();
    options.hooks.interrupted = resume_daemon;
    options.hooks.user = &daemon_pid;
    ckptd *handle = job_open("run", &options);
    job_expect_latest(handle, &state, 7);
    job_close(handle);
}

Test(epochs, a_second_live_job_is_refused)
{
    ckptd *first = job_open("run", NULL);
    ckptd_options options = job_options();
    options.timeout_ms = 50;
    ckptd *second = NULL;
    MUST_FAIL(ckptd_open("./run/", &options, &second, &fixture_error), CKPTD_ERR_LOCKED,
              "another live job");
    cr_assert_null(second);
    job_commit(first, &state, 1);
    job_close(first);
}

Test(epochs, a_fenced_daemon_commits_and_prunes_nothing)
{
    const pid_t daemon_pid = fixture_start_daemon(NULL, NULL);
    const peer_slot slot = peer_make_slot(&state, true);
    peer stale;
    peer_connect(&stale);
    MUST(peer_open_run(&stale, "run"));
    MUST(peer_save(&stale, 1, &slot));
    MUST(peer_save(&stale, 2, &slot));
    fixture_signal(daemon_pid, SIGSTOP);
    stale.meta.retention.keep_last = 1;
    peer_send_save(&stale, 3, &slot);
    close(slot.fd);
    epoch_end(&stale.run, &stale.era, false);

    ckptd_options options = job_options();
    options.timeout_ms = 200;
    ckptd *handle = job_open("run", &options);
    MUST_HOLD(fixture_warnings, "its unfinished saves are dropped");
    fixture_signal(daemon_pid, SIGCONT);
    MUST_FAIL(peer_await_save(&stale), CKPTD_ERR_FENCED, "a newer job took the run over");
    peer_close(&stale);
    job_close(handle);
    job_expect_steps("run", "1 2");
    MUST(job_verify("run"));
}

Test(epochs, a_failed_save_is_reported_by_its_ticket_every_time)
{
    ckptd *handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    folder here;
    MUST(folder_open(".", &here, &fixture_error));
    MUST(folder_remove(&here, "run", &fixture_error));
    folder_close(&here);
    const ckptd_ticket ticket = job_save(handle, &state, 2);
    for (int i = 0; i < 2; i++) {
        MUST_FAIL(ckptd_wait(handle, ticket, &fixture_error), CKPTD_ERR_FENCED, "step 2");
    }
    cr_assert_eq(ckptd_save_state(handle, ticket), CKPTD_FAILED);
    cr_assert_eq(job_stats(handle).saves_failed, 1);
    job_save(handle, &state, 3);
    MUST_FAIL(ckptd_close(handle, &fixture_error), CKPTD_ERR_FENCED, "step 3");
}

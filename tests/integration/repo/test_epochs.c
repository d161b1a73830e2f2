/* One job at a time writes a run; a killed job's last save counts; a stale one changes nothing. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/integration/suite.h"
#include "tests/support/c/child.h"
#include "tests/support/c/peer.h"
#include "tests/support/c/tamper.h"

TestSuite(epochs, .init = suite_begin, .fini = suite_end, .timeout = TEST_LIMIT_S);

Test(epochs, a_trainer_killed_right_after_save_resumes_from_that_step)
{
    static const char *const steps[] = {"1", "2", "3", "4", "5"};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        child_expect_killed(COMMAND(TRAINER_PATH, "run", steps[i], "die"));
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

Test(epochs, a_second_live_job_is_refused_and_a_reader_is_not)
{
    const pid_t first =
        child_start_until(COMMAND(TRAINER_PATH, "run", "1", "wait", "stay"), "staying");
    ckptd_options options = job_options();
    options.timeout_ms = 50;
    ckptd *second = NULL;
    const ckptd_code code = ckptd_open("./run/", &options, &second, &fixture_error);
    const ckptd_error refusal = fixture_error;
    const ckptd_code verdict = job_verify("run");
    fixture_signal(first, SIGKILL);
    cr_assert(code == CKPTD_ERR_LOCKED && second == NULL && verdict == CKPTD_OK);
    char host[HOST_NAME_MAX + 1] = "";
    char owner[sizeof host + 32];
    gethostname(host, sizeof host - 1);
    snprintf(owner, sizeof owner, "pid %d on host %s", first, host);
    MUST_HOLD(refusal.message, owner);

    second = job_open("run", NULL);
    job_expect_latest(second, &state, 1);
    job_close(second);
}

Test(epochs, a_refused_job_does_not_disturb_the_live_one)
{
    ckptd *first = job_open("run", NULL);
    child_expect(COMMAND(TRAINER_PATH, "run", "5", "close"), 1, "another live job");
    job_commit(first, &state, 1);
    job_close(first);
    job_expect_run("run", &state, "1");
}

Test(epochs, opening_again_in_one_process_finishes_and_closes_the_older_handle)
{
    ckptd *first = job_open("run", NULL);
    job_save(first, &state, 1);
    const ckptd_ticket held = job_save_in_memory(first, &state, 2);
    ckptd *second = job_open("./run/", NULL);
    job_expect_steps("run", "1 2");
    MUST(ckptd_wait(first, held, &fixture_error));
    MUST_FAIL(ckptd_save(first, 3, NULL, 0, NULL, NULL, &fixture_error), CKPTD_ERR_CLOSED,
              "opened again");
    MUST_FAIL(ckptd_prepare(first, NULL, 0, 0, &fixture_error), CKPTD_ERR_CLOSED, "opened again");
    MUST_FAIL(ckptd_restore(first, NULL, 0, NULL, NULL, &fixture_error), CKPTD_ERR_CLOSED,
              "opened again");
    MUST_FAIL(ckptd_remove(first, &CKPTD_REMOVAL_INIT, NULL, &fixture_error), CKPTD_ERR_CLOSED,
              "opened again");
    job_expect_latest(second, &state, 2);
    job_close(first);
    child_expect(COMMAND(TRAINER_PATH, "run", "5", "close"), 1, "another live job");
    job_save(second, &state, 3);
    job_close(second);
    job_expect_run("run", &state, "1 2 3");
    cr_assert_str_empty(fixture_warnings, "%s", fixture_warnings);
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
    tamper_remove("run");
    const ckptd_ticket ticket = job_save(handle, &state, 2);
    for (int i = 0; i < 2; i++) {
        MUST_FAIL(ckptd_wait(handle, ticket, &fixture_error), CKPTD_ERR_FENCED, "step 2");
    }
    cr_assert_eq(ckptd_save_state(handle, ticket), CKPTD_FAILED);
    cr_assert_eq(job_stats(handle).saves_failed, 1);
    job_save(handle, &state, 3);
    MUST_FAIL(ckptd_close(handle, &fixture_error), CKPTD_ERR_FENCED, "step 3");
}

/* The daemon is killed or told to stop: nothing is lost, and nothing is committed twice. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/size.h"
#include "tests/integration/suite.h"
#include "tests/support/c/child.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/peer.h"
#include "tests/support/c/tamper.h"

TestSuite(restarts, .init = suite_begin_with_failpoints, .fini = suite_end,
          .timeout = TEST_LIMIT_S);

static void kill_daemon(void)
{
    fixture_signal(fixture_daemon_pid(), SIGKILL);
}

/* Gives a handle with step 1 durable, step 2 half written and step 3 behind it. */
static ckptd *stage_two(const ckptd_options *options)
{
    ckptd *handle = job_open("run", options);
    job_commit(handle, &state, 1);
    failpoint_set(FAILPOINT_STALL, 0);
    job_save(handle, &state, 2);
    job_save(handle, &state, 3);
    failpoint_await_stall();
    state_fill(&state, 99);
    return handle;
}

Test(restarts, an_idle_daemon_is_replaced_by_the_next_save)
{
    ckptd *handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    kill_daemon();
    EVENTUALLY(job_stats(handle).daemon_pid == 0);
    job_commit(handle, &state, 2);
    cr_assert_eq(job_stats(handle).daemon_pid, fixture_daemon_pid());
    job_close(handle);
    job_expect_run("run", &state, "1 2");
    cr_assert_str_empty(fixture_warnings, "%s", fixture_warnings);
}

Test(restarts, a_half_written_save_is_written_afresh)
{
    state_add_large(&state);
    ckptd *handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_DIE_WRITING, 4 * MIB);
    job_commit(handle, &state, 1);
    cr_assert_not(failpoint_is_set(FAILPOINT_DIE_WRITING));
    MUST_HOLD(fixture_warnings, "before step 1 was durable; sending it again");
    cr_assert(fixture_status_has("\"slots\":2"), "the new daemon does not count the slots");
    job_close(handle);
    job_expect_run("run", &state, "1");
}

Test(restarts, two_staged_saves_are_sent_again_in_order)
{
    ckptd *handle = stage_two(NULL);
    kill_daemon();
    failpoint_clear(FAILPOINT_STALL);
    job_wait(handle);
    cr_assert_eq(job_stats(handle).saves_durable, 3);
    job_close(handle);
    job_expect_run("run", &state, "1 2 3");
}

Test(restarts, a_commit_that_was_not_acknowledged_is_not_made_twice)
{
    ckptd *handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_DIE_UNREPORTED, 0);
    job_save_with(handle, &state, 1,
                  (ckptd_save_options){.labels = COMMAND("first"), .label_count = 1});
    job_commit(handle, &state, 2);
    cr_assert_not(failpoint_is_set(FAILPOINT_DIE_UNREPORTED));
    job_close(handle);
    job_expect_run("run", &state, "1 2");
    job_expect_steps("run/first", "1");
}

Test(restarts, a_removal_that_was_not_acknowledged_succeeds)
{
    ckptd *handle = job_open("run", NULL);
    job_save(handle, &state, 0);
    job_commit(handle, &state, 1);
    failpoint_set(FAILPOINT_DIE_UNREPORTED, 0);
    MUST(ckptd_remove(handle, &CKPTD_REMOVAL_INIT, NULL, &fixture_error));
    job_close(handle);
    cr_assert_not(failpoint_is_set(FAILPOINT_DIE_UNREPORTED));
    job_expect_run("run", &state, "1");
}

Test(restarts, without_autostart_saves_are_held_until_a_daemon_comes)
{
    setenv("CKPTD_AUTOSTART", "0", 1);
    fixture_start_daemon(FAILPOINT_DAEMON_PATH, NULL);
    ckptd *handle = stage_two(NULL);
    kill_daemon();
    EVENTUALLY(job_stats(handle).daemon_pid == 0);
    cr_assert_eq(ckptd_save_state(handle, 3), CKPTD_STAGED);
    job_expect_steps("run", "1");
    fixture_start_daemon(NULL, NULL);
    job_close(handle);
    job_expect_run("run", &state, "1 2 3");
}

Test(restarts, with_no_daemon_to_come_waiting_says_why_and_closing_says_what_is_lost)
{
    setenv("CKPTD_AUTOSTART", "0", 1);
    fixture_start_daemon(NULL, NULL);
    ckptd_options options = job_options();
    options.timeout_ms = 600;
    ckptd *handle = job_open("run", &options);
    EVENTUALLY(job_stats(handle).daemon_pid != 0);
    kill_daemon();
    EVENTUALLY(job_stats(handle).daemon_pid == 0);
    cr_assert_eq(ckptd_save_state(handle, job_save(handle, &state, 1)), CKPTD_ACCEPTED);
    MUST_HOLD(fixture_warnings, "holds the save until there is a daemon again");
    MUST_FAIL(ckptd_close(handle, &fixture_error), CKPTD_ERR_TIMEOUT, "CKPTD_AUTOSTART");
    MUST_HOLD(fixture_warnings, "step 1 is lost");
}

Test(restarts, a_save_that_kills_every_daemon_fails_and_the_next_one_works)
{
    ckptd *handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_DIE_ALWAYS, 0);
    MUST_FAIL(ckptd_wait(handle, job_save(handle, &state, 1), &fixture_error), CKPTD_ERR_DAEMON,
              "5th time");
    failpoint_clear(FAILPOINT_DIE_ALWAYS);
    job_save(handle, &state, 2);
    job_close(handle);
    job_expect_run("run", &state, "2");
}

Test(restarts, a_save_in_memory_goes_to_the_next_daemon_unasked)
{
    const pid_t trainer =
        child_start_until(COMMAND(TRAINER_PATH, "run", "1", "m2", "m3", "wait", "stay"), "staying");
    EVENTUALLY(fixture_status_has("\"memory_only_step\":3"));
    kill_daemon();
    EVENTUALLY(fixture_status_has("\"memory_only_step\":3"));
    job_expect_steps("run", "1");
    fixture_signal(trainer, SIGKILL);
    job_close(job_open("run", NULL));
    job_expect_run("run", &state, "1 3");
}

Test(restarts, a_flush_is_asked_for_again)
{
    ckptd *handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_DIE_WRITING, 0);
    const ckptd_ticket ticket = job_save_in_memory(handle, &state, 1);
    ckptd_flush(handle);
    job_save_in_memory(handle, &state, 2);
    EVENTUALLY(ckptd_save_state(handle, ticket) == CKPTD_DURABLE);
    cr_assert_not(failpoint_is_set(FAILPOINT_DIE_WRITING));
    job_close(handle);
    job_expect_run("run", &state, "1 2");
}

Test(restarts, the_daemon_finishes_both_saves_of_a_killed_trainer)
{
    failpoint_set(FAILPOINT_STALL, 0);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "1", "2", "die"));
    job_expect_steps("run", "");
    failpoint_clear(FAILPOINT_STALL);
    EVENTUALLY(fixture_status_has("\"runs\":[]"));
    job_expect_run("run", &state, "1 2");
}

Test(restarts, with_both_killed_the_same_step_is_saved_again)
{
    child_expect(COMMAND(TRAINER_PATH, "run", "1", "close"), 0, "");
    failpoint_set(FAILPOINT_STALL, 0);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "2", "die"));
    failpoint_await_stall();
    kill_daemon();
    failpoint_clear(FAILPOINT_STALL);
    ckptd *handle = job_open("run", NULL);
    cr_assert_neq(access("run/.pending/2", F_OK), 0);
    job_expect_latest(handle, &state, 1);
    job_save(handle, &state, 2);
    job_close(handle);
    job_expect_run("run", &state, "1 2");
}

Test(restarts, sigterm_finishes_every_staged_save)
{
    ckptd *handle = stage_two(NULL);
    const pid_t pid = fixture_daemon_pid();
    kill(pid, SIGTERM);
    EVENTUALLY(fixture_daemon_pid() == 0);
    failpoint_clear(FAILPOINT_STALL);
    cr_assert_eq(fixture_signal(pid, 0), 0);
    job_expect_steps("run", "1 2 3");
    job_close(handle);
    cr_assert_eq(fixture_daemon_pid(), 0);
    cr_assert_str_empty(fixture_warnings, "%s", fixture_warnings);
}

static int unstall_once_warned(void *user)
{
    (void)user;
    if (strstr(fixture_warnings, "the daemon is stopping") != NULL) {
        failpoint_clear(FAILPOINT_STALL);
    }
    return 0;
}

Test(restarts, a_save_made_while_the_daemon_drains_goes_to_the_next_one)
{
    ckptd_options options = job_options();
    options.hooks.interrupted = unstall_once_warned;
    ckptd *handle = job_open("run", &options);
    failpoint_set(FAILPOINT_STALL, 0);
    job_save(handle, &state, 1);
    failpoint_await_stall();
    peer idle;
    peer_connect(&idle);
    const pid_t pid = fixture_daemon_pid();
    kill(pid, SIGTERM);
    /* Once the daemon hangs up on this one, it takes nothing more from any client. */
    struct pollfd ended = {idle.fd, POLLIN, 0};
    EVENTUALLY(poll(&ended, 1, 0) == 1);
    peer_close(&idle);
    job_save(handle, &state, 2);
    cr_assert_eq(ckptd_save_state(handle, 1), CKPTD_DURABLE);
    job_commit(handle, &state, 3);
    cr_assert_neq(job_stats(handle).daemon_pid, pid);
    cr_assert_eq(fixture_signal(pid, 0), 0);
    job_close(handle);
    job_expect_run("run", &state, "1 2 3");
}

Test(restarts, a_second_sigterm_does_not_cut_the_draining_short)
{
    ckptd *handle = stage_two(NULL);
    const pid_t pid = fixture_daemon_pid();
    kill(pid, SIGTERM);
    EVENTUALLY(fixture_daemon_pid() == 0);
    kill(pid, SIGTERM);
    failpoint_clear(FAILPOINT_STALL);
    cr_assert_eq(fixture_signal(pid, 0), 0);
    job_expect_run("run", &state, "1 2 3");
    job_close(handle);
}

Test(restarts, sigint_ends_a_draining_daemon_and_the_client_makes_up_for_it)
{
    ckptd *handle = stage_two(NULL);
    const pid_t pid = fixture_daemon_pid();
    kill(pid, SIGTERM);
    EVENTUALLY(fixture_daemon_pid() == 0);
    cr_assert_neq(fixture_signal(pid, SIGINT), 0);
    failpoint_clear(FAILPOINT_STALL);
    job_close(handle);
    job_expect_run("run", &state, "1 2 3");
}

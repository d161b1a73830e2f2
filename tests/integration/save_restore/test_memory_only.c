/* Saves that stay in the daemon's memory until something has them written. */
#include <signal.h>
#include <stdlib.h>

#include "tests/integration/suite.h"
#include "tests/support/c/child.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/tamper.h"

TestSuite(memory_only, .init = suite_begin_with_failpoints, .fini = suite_end,
          .timeout = TEST_LIMIT_S);

/* Gives a handle whose steps 1 and 2 are superseded, and whose step 3 is in memory. */
static ckptd *hold_third(void)
{
    ckptd *handle = job_open("run", NULL);
    for (int64_t step = 1; step <= 3; step++) {
        job_save_in_memory(handle, &state, step);
    }
    job_wait(handle);
    state_fill(&state, 99);
    return handle;
}

Test(memory_only, each_supersedes_the_last_and_close_writes_the_newest)
{
    ckptd *handle = hold_third();
    cr_assert_eq(ckptd_save_state(handle, 1), CKPTD_SUPERSEDED);
    cr_assert_eq(ckptd_save_state(handle, 2), CKPTD_SUPERSEDED);
    cr_assert_eq(ckptd_save_state(handle, 3), CKPTD_STAGED);
    MUST(ckptd_wait(handle, 2, &fixture_error));
    const ckptd_stats stats = job_stats(handle);
    cr_assert(stats.saves_accepted == 3 && stats.saves_superseded == 2 && stats.saves_durable == 0);
    cr_assert(fixture_status_has("\"memory_only_step\":3"));
    job_expect_steps("run", "");
    job_close(handle);
    job_expect_run("run", &state, "3");
}

Test(memory_only, flush_writes_it)
{
    ckptd *handle = hold_third();
    ckptd_flush(handle);
    EVENTUALLY(ckptd_save_state(handle, 3) == CKPTD_DURABLE);
    ckptd_flush(handle);
    job_close(handle);
    job_expect_run("run", &state, "3");
}

Test(memory_only, waiting_for_its_ticket_writes_it)
{
    ckptd *handle = hold_third();
    MUST(ckptd_wait(handle, 3, &fixture_error));
    job_expect_steps("run", "3");
    job_close(handle);
}

Test(memory_only, a_restore_or_reader_in_the_same_process_sees_it)
{
    ckptd *handle = hold_third();
    job_expect_latest(handle, &state, 3);
    job_save_in_memory(handle, &state, 4);
    MUST(job_verify("run"));
    job_expect_steps("run", "3 4");
    job_close(handle);
}

Test(memory_only, sigterm_writes_it_once)
{
    ckptd *handle = hold_third();
    cr_assert_eq(fixture_signal(fixture_daemon_pid(), SIGTERM), 0);
    job_expect_steps("run", "3");
    job_close(handle);
    job_expect_run("run", &state, "3");
}

Test(memory_only, a_crash_costs_no_step_that_was_saved)
{
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "1", "m2", "m3", "m4", "die"));
    ckptd *handle = job_open("run", NULL);
    job_expect_latest(handle, &state, 4);
    job_close(handle);
    job_expect_run("run", &state, "1 4");
}

Test(memory_only, a_later_save_to_the_disk_makes_it_needless)
{
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "m1", "2", "die"));
    ckptd *handle = job_open("run", NULL);
    job_expect_steps("run", "2");
    const ckptd_ticket ticket = job_save_in_memory(handle, &state, 3);
    job_commit(handle, &state, 4);
    cr_assert_eq(ckptd_save_state(handle, ticket), CKPTD_SUPERSEDED);
    job_close(handle);
    job_expect_run("run", &state, "2 4");
}

Test(memory_only, a_third_slot_keeps_them_going_beside_a_slow_disk)
{
    ckptd *handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_STALL, 0);
    job_save(handle, &state, 1);
    for (int64_t step = 2; step <= 20; step++) {
        job_save_in_memory(handle, &state, step);
    }
    cr_assert_eq(job_stats(handle).slots, 3);
    cr_assert_eq(ckptd_save_state(handle, 1), CKPTD_STAGED);
    failpoint_clear(FAILPOINT_STALL);
    job_close(handle);
    job_expect_run("run", &state, "1 20");
}

Test(memory_only, with_two_slots_the_newest_whole_snapshot_is_not_overwritten)
{
    setenv("CKPTD_MEMORY", "60M", 1);
    state_add_large(&state);
    ckptd_options options = job_options();
    options.on_busy = CKPTD_BUSY_SKIP;
    ckptd *handle = job_open("run", &options);
    failpoint_set(FAILPOINT_STALL, 0);
    job_save(handle, &state, 1);
    cr_assert_eq(job_save_in_memory(handle, &state, 2), 2);
    cr_assert_eq(job_save_in_memory(handle, &state, 3), 0);
    cr_assert_eq(job_stats(handle).slots, 2);
    failpoint_clear(FAILPOINT_STALL);
    job_close(handle);
    job_expect_run("run", &state, "1 2");
}

Test(memory_only, with_one_slot_every_save_is_written)
{
    setenv("CKPTD_MEMORY", "30M", 1);
    state_add_large(&state);
    ckptd *handle = job_open("run", NULL);
    job_save_in_memory(handle, &state, 1);
    job_save_in_memory(handle, &state, 2);
    job_wait(handle);
    job_expect_steps("run", "1 2");
    MUST_HOLD(fixture_warnings, "so every save is written");
    job_close(handle);
}

Test(memory_only, a_state_that_outgrows_two_slots_has_the_held_save_written)
{
    setenv("CKPTD_MEMORY", "30M", 1);
    ckptd *handle = hold_third();
    state_add_large(&state);
    job_save_in_memory(handle, &state, 4);
    job_expect_latest(handle, &state, 4);
    job_expect_steps("run", "3 4");
    job_close(handle);
}

Test(memory_only, close_returns_the_failure_to_write_it)
{
    ckptd *handle = hold_third();
    failpoint_set(FAILPOINT_FULL, 0);
    MUST_FAIL(ckptd_close(handle, &fixture_error), CKPTD_ERR_NO_SPACE, "step 3");
}

Test(memory_only, it_cannot_have_labels)
{
    ckptd *handle = job_open("run", NULL);
    const ckptd_save_options options = {.struct_size = sizeof options,
                                        .labels = COMMAND("best"),
                                        .label_count = 1,
                                        .memory_only = 1};
    MUST_FAIL(ckptd_save(handle, 1, NULL, 0, &options, NULL, &fixture_error), CKPTD_ERR_INVALID,
              "labels");
    job_close(handle);
}

Test(memory_only, it_outlasts_a_later_save_that_fails)
{
    ckptd *handle = hold_third();
    failpoint_set(FAILPOINT_FULL, 0);
    job_save(handle, &state, 4);
    MUST_FAIL(ckptd_wait(handle, CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_NO_SPACE, "step 4");
    cr_assert_eq(ckptd_save_state(handle, 3), CKPTD_STAGED);
    failpoint_clear(FAILPOINT_FULL);
    job_close(handle);
    job_expect_run("run", &state, "3");
}

Test(memory_only, the_next_job_hears_that_it_was_lost_after_the_crash)
{
    failpoint_set(FAILPOINT_FULL, 0);
    child_expect_killed(COMMAND(TRAINER_PATH, "run", "m7", "die"));
    ckptd *handle = job_open("run", NULL);
    failpoint_clear(FAILPOINT_FULL);
    job_commit(handle, &state, 1);
    MUST_HOLD(fixture_warnings, "lost after its trainer died: saving step 7");
    job_close(handle);
}

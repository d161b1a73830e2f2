/* The budget across clients, and a state that passes through a small slot in windows. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util/size.h"
#include "tests/integration/suite.h"
#include "tests/support/c/child.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/tamper.h"

static void begin(void)
{
    suite_begin_with_failpoints();
    state_add_large(&state);
    setenv("CKPTD_MEMORY", "12M", 1);
}

TestSuite(windows, .init = begin, .fini = suite_end, .timeout = TEST_LIMIT_S);

#define MIDDLE_OFFSET (2 * MIB)

static ckptd_code save(ckptd *handle, int64_t step, ckptd_ticket *ticket)
{
    state_fill(&state, step);
    return ckptd_save(handle, step, state.items, state.count, NULL, ticket, &fixture_error);
}

static void expect_next_save_works(ckptd *handle)
{
    failpoint_clear(FAILPOINT_STALL);
    failpoint_clear(FAILPOINT_FULL);
    job_save(handle, &state, 2);
    job_close(handle);
    job_expect_run("run", &state, "2");
}

Test(windows, the_save_is_durable_when_it_returns_and_is_counted_and_warned_about)
{
    ckptd *handle = job_open("run", NULL);
    for (int64_t step = 1; step <= 2; step++) {
        cr_assert_eq(ckptd_save_state(handle, job_save(handle, &state, step)), CKPTD_DURABLE);
    }
    const ckptd_stats stats = job_stats(handle);
    cr_assert(stats.windowed && stats.saves_windowed == 2 && stats.slots == 1);
    cr_assert_leq(stats.slot_bytes, 12 * MIB);
    MUST_HOLD(fixture_warnings, "each save waits for the disk");
    job_expect_latest(handle, &state, 2);
    job_close(handle);
    job_expect_run("run", &state, "1 2");
}

Test(windows, odd_sizes_and_side_files_pass_with_every_codec_on_the_least_budget)
{
    setenv("CKPTD_MEMORY", "1M", 1);
    for (unsigned i = 0; i < 3000; i++) {
        char name[32];
        snprintf(name, sizeof name, "small/%u", i);
        state_add(&state, name, CKPTD_BYTES, i % 500 == 7 ? MIB + i : i % 131);
    }
    state_add(&state, "empty at the end", CKPTD_INT8, 0);
    const ckptd_file file = {"config.json", "{}", 2};
    for (ckptd_codec codec = CKPTD_CODEC_AUTO; codec <= CKPTD_CODEC_NONE; codec++) {
        ckptd_options options = job_options();
        options.codec = codec;
        ckptd *handle = job_open("run", &options);
        job_save_with(handle, &state, codec, (ckptd_save_options){.files = &file, .file_count = 1});
        cr_assert_eq(job_stats(handle).saves_windowed, 1);
        job_close(handle);
    }
    job_expect_run("run", &state, "0 1 2");
    cr_assert(tamper_holds("run/000003-step-2/config.json", "{}"));
}

Test(windows, a_state_that_fits_the_smallest_slot_after_all_is_not_windowed)
{
    setenv("CKPTD_MEMORY", "1M", 1);
    test_state snug = {0};
    state_add(&snug, "bytes", CKPTD_BYTES, 9 * MIB);
    ckptd *handle = job_open("run", NULL);
    job_commit(handle, &snug, 1);
    cr_assert(job_stats(handle).saves_windowed == 0 && !job_stats(handle).windowed);
    job_close(handle);
    state_free(&snug);
}

Test(windows, clients_share_the_budget_and_go_back_to_whole_slots)
{
    setenv("CKPTD_MEMORY", "84M", 1);
    static const char *const runs[] = {"a", "b", "run"};
    ckptd *handles[COUNT_OF(runs)];
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        handles[i] = job_open(runs[i], NULL);
        job_commit(handles[i], &state, 1);
        cr_assert_eq(job_stats(handles[i]).slots, i == 0 ? 2 : 1);
        cr_assert_eq(job_stats(handles[i]).windowed, i == 2);
    }
    job_close(handles[0]);
    job_commit(handles[2], &state, 2);
    const ckptd_stats stats = job_stats(handles[2]);
    cr_assert(!stats.windowed && stats.saves_windowed == 1 && stats.slots == 2);
    job_close(handles[2]);
    job_expect_run("run", &state, "1 2");

    job_commit(handles[1], &state, 2);
    EVENTUALLY(job_stats(handles[1]).slots == 2);
    job_close(handles[1]);
    EVENTUALLY(fixture_status_has("\"granted_bytes\":0,"));
}

Test(windows, a_failure_in_the_middle_is_returned_once)
{
    ckptd *handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_FULL, MIDDLE_OFFSET);
    ckptd_ticket ticket = 0;
    MUST_FAIL(save(handle, 1, &ticket), CKPTD_ERR_NO_SPACE, "saving step 1");
    cr_assert_eq(ckptd_save_state(handle, ticket), CKPTD_FAILED);
    expect_next_save_works(handle);
}

Test(windows, a_daemon_killed_in_the_middle_is_given_them_all_again)
{
    ckptd *handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_DIE_WRITING, MIDDLE_OFFSET);
    job_save(handle, &state, 1);
    cr_assert_not(failpoint_is_set(FAILPOINT_DIE_WRITING));
    failpoint_set(FAILPOINT_DIE_UNREPORTED, 0);
    job_save(handle, &state, 2);
    cr_assert_not(failpoint_is_set(FAILPOINT_DIE_UNREPORTED));
    job_close(handle);
    job_expect_run("run", &state, "1 2");
}

static int terminate_once_stalled(void *pid)
{
    if (failpoint_is_set(FAILPOINT_STALL) && failpoint_is_set(FAILPOINT_STALLED)) {
        kill(*(pid_t *)pid, SIGTERM);
        EVENTUALLY(fixture_daemon_pid() == 0);
        failpoint_clear(FAILPOINT_STALL);
    }
    return 0;
}

Test(windows, a_daemon_told_to_stop_in_the_middle_leaves_the_save_to_the_next)
{
    state_add_bulk(&state);
    pid_t pid = fixture_start_daemon(FAILPOINT_DAEMON_PATH, NULL);
    ckptd_options options = job_options();
    options.hooks.interrupted = terminate_once_stalled;
    options.hooks.user = &pid;
    ckptd *handle = job_open("run", &options);
    failpoint_set(FAILPOINT_STALL, 0);
    job_save(handle, &state, 1);
    cr_assert_eq(fixture_signal(pid, 0), 0);
    job_close(handle);
    job_expect_run("run", &state, "1");
}

static int interrupt_once_stalled(void *user)
{
    (void)user;
    return failpoint_is_set(FAILPOINT_STALL) && failpoint_is_set(FAILPOINT_STALLED);
}

Test(windows, an_interruption_in_the_middle_gives_the_save_up)
{
    state_add_bulk(&state);
    ckptd_options options = job_options();
    options.hooks.interrupted = interrupt_once_stalled;
    ckptd *handle = job_open("run", &options);
    failpoint_set(FAILPOINT_STALL, 0);
    MUST_FAIL(save(handle, 1, NULL), CKPTD_ERR_INTERRUPTED, "step 1 is given up");
    expect_next_save_works(handle);
}

Test(windows, a_timeout_in_the_middle_gives_the_save_up)
{
    state_add_bulk(&state);
    ckptd_options options = job_options();
    options.timeout_ms = 1500;
    ckptd *handle = job_open("run", &options);
    failpoint_set(FAILPOINT_STALL, 0);
    ckptd_ticket ticket = 0;
    MUST_FAIL(save(handle, 1, &ticket), CKPTD_ERR_TIMEOUT, "step 1 is given up");
    failpoint_clear(FAILPOINT_STALL);
    EVENTUALLY(ckptd_save_state(handle, ticket) == CKPTD_FAILED);
    cr_assert(fixture_status_has("saving step 1: the trainer gave it up: "));
    cr_assert(fixture_status_has("the daemon to write a save in windows"));
    job_close(handle);
    job_expect_steps("run", "");
}

Test(windows, a_trainer_killed_in_the_middle_leaves_nothing)
{
    failpoint_set(FAILPOINT_STALL, 0);
    const pid_t trainer = child_start("child.log", COMMAND(TRAINER_PATH, "run", "bulk", "1"));
    failpoint_await_stall();
    fixture_signal(trainer, SIGKILL);
    failpoint_clear(FAILPOINT_STALL);
    expect_next_save_works(job_open("run", NULL));
    cr_assert(tamper_holds("sock.log", "before the last window"));
}

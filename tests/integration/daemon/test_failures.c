/* on_busy and on_error, and a hung disk beside other runs. */
#include <unistd.h>

#include "tests/integration/suite.h"
#include "tests/support/c/failpoints.h"

TestSuite(failures, .init = suite_begin_with_failpoints, .fini = suite_end,
          .timeout = TEST_LIMIT_S);

/* Gives a handle whose step 1 has failed, which no call has reported. */
static ckptd *fail_first(ckptd_on_error on_error)
{
    ckptd_options options = job_options();
    options.on_error = on_error;
    ckptd *handle = job_open("run", &options);
    failpoint_set(FAILPOINT_FULL, 0);
    const ckptd_ticket ticket = job_save(handle, &state, 1);
    EVENTUALLY(ckptd_save_state(handle, ticket) == CKPTD_FAILED);
    failpoint_clear(FAILPOINT_FULL);
    return handle;
}

Test(failures, the_next_save_is_accepted_and_returns_the_failure_once)
{
    ckptd *handle = fail_first(CKPTD_ERROR_RETURN);
    cr_assert_neq(access("run/.pending/1/1", F_OK), 0);
    ckptd_ticket ticket = 0;
    state_fill(&state, 2);
    MUST_FAIL(ckptd_save(handle, 2, state.items, state.count, NULL, &ticket, &fixture_error),
              CKPTD_ERR_NO_SPACE, "saving step 1");
    MUST_HOLD(fixture_error.message, "needs up to");
    MUST_HOLD(fixture_error.message, "step 2 was accepted");
    cr_assert_eq(ticket, 2);
    job_save(handle, &state, 3);
    job_close(handle);
    job_expect_run("run", &state, "2 3");
}

Test(failures, on_error_warn_makes_it_a_warning)
{
    ckptd *handle = fail_first(CKPTD_ERROR_WARN);
    job_save(handle, &state, 2);
    MUST_HOLD(fixture_warnings, "an earlier save failed: saving step 1");
    job_wait(handle);
    MUST_FAIL(ckptd_wait(handle, 1, &fixture_error), CKPTD_ERR_NO_SPACE, "step 1");
    job_close(handle);
    job_expect_run("run", &state, "2");
}

Test(failures, close_returns_it_even_with_on_error_warn)
{
    MUST_FAIL(ckptd_close(fail_first(CKPTD_ERROR_WARN), &fixture_error), CKPTD_ERR_NO_SPACE,
              "step 1");
}

Test(failures, on_busy_skip_accepts_nothing_and_says_so)
{
    ckptd_options options = job_options();
    options.on_busy = CKPTD_BUSY_SKIP;
    ckptd *handle = job_open("run", &options);
    failpoint_set(FAILPOINT_STALL, 0);
    for (int64_t step = 1; step <= 4; step++) {
        cr_assert_eq(job_save(handle, &state, step), step <= 2 ? (ckptd_ticket)step : 0);
    }
    const ckptd_stats stats = job_stats(handle);
    cr_assert(stats.saves_skipped == 2 && stats.saves_accepted == 2 && stats.busy_waits == 0);
    MUST_HOLD(fixture_warnings, "this save is skipped (1 of 3 saves");
    failpoint_clear(FAILPOINT_STALL);
    job_wait(handle);
    cr_assert_eq(job_save(handle, &state, 5), 3);
    job_close(handle);
    job_expect_run("run", &state, "1 2 5");
}

Test(failures, a_hung_write_holds_up_neither_another_run_nor_status)
{
    test_state large = {0};
    state_add_large(&large);
    ckptd *hung = job_open("hung", NULL);
    failpoint_set(FAILPOINT_STALL, 1 << 20);
    job_save(hung, &large, 1);
    failpoint_await_stall();
    ckptd *handle = job_open("run", NULL);
    job_save(handle, &state, 1);
    job_close(handle);
    cr_assert(fixture_status_has("\"writing\":{\"step\":1"));
    cr_assert_eq(ckptd_save_state(hung, 1), CKPTD_STAGED);
    failpoint_clear(FAILPOINT_STALL);
    job_close(hung);
    state_free(&large);
}

/* Commit order, listing, choosing a checkpoint, and keep_last. */
#include <signal.h>
#include <stdlib.h>

#include "tests/integration/suite.h"

TestSuite(history, .init = suite_begin, .fini = suite_end, .timeout = TEST_LIMIT_S);

static ckptd_code restore_step(ckptd *handle, int64_t step)
{
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.has_step = 1;
    options.step = step;
    return ckptd_restore(handle, state.items, state.count, &options, NULL, &fixture_error);
}

Test(history, keep_last_goes_by_commit_order_not_by_step)
{
    ckptd *handle = suite_open_keeping(2);
    job_save(handle, &state, 100);
    job_save(handle, &state, 200);
    job_commit(handle, &state, 300);
    job_expect_steps("run", "200 300");
    job_commit(handle, &state, 0);
    job_expect_steps("run", "300 0");
    job_expect_latest(handle, &state, 0);
    MUST(restore_step(handle, 300));
    cr_assert(state_holds(&state, 300));
    MUST_FAIL(restore_step(handle, 200), CKPTD_ERR_NOT_FOUND, "step 200; it has 300, 0");
    job_close(handle);
}

Test(history, a_step_saved_twice_means_its_later_commit)
{
    ckptd *handle = suite_open_keeping(0);
    job_save(handle, &state, 5);
    state_fill(&state, 55);
    MUST(ckptd_save(handle, 5, state.items, state.count, NULL, NULL, &fixture_error));
    job_save(handle, &state, 6);
    MUST(restore_step(handle, 5));
    cr_assert(state_holds(&state, 55));
    job_expect_steps("run", "5 5 6");
    job_close(handle);
}

Test(history, only_a_job_that_continues_the_run_prunes_it)
{
    ckptd *handle = suite_open_keeping(1);
    job_save(handle, &state, 100);
    job_close(handle);

    handle = suite_open_keeping(1);
    job_expect_latest(handle, &state, 100);
    job_save(handle, &state, 200);
    job_close(handle);
    job_expect_steps("run", "200");

    handle = suite_open_keeping(1);
    job_save(handle, &state, 1);
    job_save(handle, &state, 2);
    job_close(handle);
    MUST_HOLD(fixture_warnings, "without having restored");
    job_expect_steps("run", "200 2");
}

Test(history, a_listing_describes_each_checkpoint)
{
    ckptd_listing *listing = NULL;
    MUST_FAIL(ckptd_list("run", &listing, &fixture_error), CKPTD_ERR_NOT_FOUND, "run");
    ckptd *handle = suite_open_keeping(0);
    job_expect_steps("run", "");
    job_save(handle, &state, 7);
    job_commit(handle, &state, 9);
    const ckptd_stats stats = job_stats(handle);
    job_close(handle);

    MUST(ckptd_list("run", &listing, &fixture_error));
    cr_assert_null(ckptd_listing_get(listing, 2));
    const ckptd_info *info = ckptd_listing_get(listing, 1);
    cr_assert(info->status == CKPTD_OK && info->commit == 2 && info->step == 9);
    cr_assert(info->epoch == stats.epoch && info->sequence == 2 && info->ranks == 1);
    cr_assert(info->tensor_count == 2 && info->raw_bytes == 80080);
    cr_assert_eq(info->stored_bytes, stats.last_stored_bytes);
    job_expect_steps(info->path, "9");
    ckptd_listing_free(listing);
}

Test(history, restoring_needs_no_daemon)
{
    ckptd *handle = suite_open_keeping(0);
    job_save(handle, &state, 3);
    job_close(handle);
    cr_assert_eq(fixture_signal(fixture_daemon_pid(), SIGTERM), 0);

    setenv("CKPTD_AUTOSTART", "0", 1);
    handle = suite_open_keeping(0);
    MUST_HOLD(fixture_warnings, "saving will fail");
    job_expect_latest(handle, &state, 3);
    MUST_FAIL(ckptd_save(handle, 4, state.items, state.count, NULL, NULL, &fixture_error),
              CKPTD_ERR_DAEMON, "CKPTD_AUTOSTART");
    job_close(handle);
    cr_assert_eq(fixture_daemon_pid(), 0);
}

Test(history, mismatches_are_all_listed_before_anything_is_written)
{
    state_add_shaped(&state, "matrix", CKPTD_INT8, 2, (uint64_t[]){2, 3});
    ckptd *handle = suite_open_keeping(0);
    job_save(handle, &state, 1);
    test_state asked = {0};
    state_add(&asked, "weight", CKPTD_FLOAT32, 20000);
    state_add(&asked, "bias", CKPTD_FLOAT64, 10);
    state_add_shaped(&asked, "matrix", CKPTD_INT8, 2, (uint64_t[]){3, 2});
    state_add(&asked, "extra", CKPTD_INT8, 1);
    state_fill(&asked, 99);
    MUST_FAIL(ckptd_restore(handle, asked.items, asked.count, NULL, NULL, &fixture_error),
              CKPTD_ERR_MISMATCH, "extra");
    MUST_HOLD(fixture_error.message, "float64[10]");
    MUST_HOLD(fixture_error.message, "int8[2, 3]");
    cr_assert_null(strstr(fixture_error.message, "overwritten"));
    cr_assert(state_holds(&asked, 99));
    MUST(ckptd_restore(handle, asked.items, 1, NULL, NULL, &fixture_error));
    cr_assert_arr_eq(asked.items[0].data, state.items[0].data, state.items[0].size_bytes);
    state_free(&asked);
    job_close(handle);
}

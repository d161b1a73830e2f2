/* NaN is saved as it is and flagged, and never pushes out the last checkpoint without it. */
#include <math.h>

#include "tests/integration/suite.h"
#include "tests/support/c/failpoints.h"

static ckptd *handle;

static void begin(void)
{
    suite_begin_with_failpoints();
    handle = suite_open_keeping(2);
}

static void end(void)
{
    suite_close_and_end(handle);
}

TestSuite(nan_flags, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static float *last_weight(const ckptd_tensor *tensor)
{
    return (float *)tensor->data + tensor->shape[0] - 1;
}

static void commit_with(int64_t step, const ckptd_tensor *tensor, float value)
{
    state_fill(&state, step);
    *last_weight(tensor) = value;
    MUST(ckptd_save(handle, step, state.items, state.count, NULL, NULL, &fixture_error));
    job_wait(handle);
}

static ckptd_code restore(ckptd_read_options options, int64_t *step)
{
    options.struct_size = sizeof options;
    return ckptd_restore(handle, state.items, state.count, &options, step, &fixture_error);
}

Test(nan_flags, one_nan_in_a_last_chunk_flags_its_tensor_alone)
{
    state_add_large(&state);
    commit_with(1, &state.items[2], NAN);
    MUST_HOLD(fixture_warnings, "step 1 was saved with NaN in 1 of its tensors");
    state_fill(&state, -1);
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    cr_assert_eq(ckptd_reader_info(reader)->nan_tensors, 1);
    cr_assert(ckptd_reader_find(reader, "large")->has_nan);
    cr_assert_not(ckptd_reader_find(reader, "weight")->has_nan);
    MUST(ckptd_reader_read(reader, state.items, state.count, &fixture_error));
    cr_assert(isnan(*last_weight(&state.items[2])));
    ckptd_reader_close(reader);
}

Test(nan_flags, a_minus_infinity_mask_and_integers_are_no_alarm)
{
    state_fill(&state, 1);
    *last_weight(&state.items[0]) = -INFINITY;
    memset(state.items[1].data, 0xff, state.items[1].size_bytes);
    MUST(ckptd_save(handle, 1, state.items, state.count, NULL, NULL, &fixture_error));
    MUST(restore((ckptd_read_options){.healthy = 1}, NULL));
    cr_assert_str_empty(fixture_warnings, "%s", fixture_warnings);
}

Test(nan_flags, the_last_healthy_checkpoint_is_kept_and_can_be_asked_for)
{
    job_save(handle, &state, 1);
    job_save(handle, &state, 2);
    for (int64_t step = 3; step <= 6; step++) {
        commit_with(step, &state.items[0], NAN);
    }
    job_expect_steps("run", "2 5 6");
    int64_t step = 0;
    MUST(restore(CKPTD_READ_OPTIONS_INIT, &step));
    cr_assert_eq(step, 6);
    MUST(restore((ckptd_read_options){.healthy = 1}, &step));
    cr_assert(step == 2 && state_holds(&state, 2));
    MUST_HOLD(fixture_warnings, "step-6 has NaN in 1 of its tensors");
    job_commit(handle, &state, 3);
    job_expect_steps("run", "6 3");
}

Test(nan_flags, with_none_healthy_asking_for_one_fails_and_is_no_fresh_start)
{
    commit_with(1, &state.items[0], NAN);
    state_fill(&state, 99);
    MUST_FAIL(restore((ckptd_read_options){.healthy = 1}, NULL), CKPTD_ERR_NOT_FOUND,
              "no healthy checkpoint");
    MUST_FAIL(restore((ckptd_read_options){.healthy = 1, .has_step = 1, .step = 1}, NULL),
              CKPTD_ERR_NOT_FOUND, "has NaN");
    cr_assert(state_holds(&state, 99));
}

Test(nan_flags, a_removal_spares_the_last_checkpoint_without_nan)
{
    handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    commit_with(2, &state.items[0], NAN);
    const ckptd_removal first = {.struct_size = sizeof first, .step = 1};
    MUST(ckptd_remove(handle, &first, NULL, &fixture_error));
    MUST_FAIL(ckptd_wait(handle, CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_INVALID,
              "the last checkpoint without NaN");
    job_commit(handle, &state, 3);
    MUST(ckptd_remove(handle, &first, NULL, &fixture_error));
    job_wait(handle);
    job_expect_steps("run", "2 3");
}

/* ckptd_capture_begin and its fellows, with one rank. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/fs/folder.h"
#include "tests/integration/suite.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/stock.h"
#include "tests/support/c/tamper.h"

TestSuite(captures, .init = suite_begin_with_failpoints, .fini = suite_end,
          .timeout = TEST_LIMIT_S);

static char staging[PATH_MAX];

static const char *inside(const char *name)
{
    static char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", staging, name);
    return path;
}

static void begin(ckptd *handle, int64_t step)
{
    const char *path = NULL;
    MUST(ckptd_capture_begin(handle, step, &path, &fixture_error));
    snprintf(staging, sizeof staging, "%s", path);
    state_fill(&state, step);
}

static ckptd_code stage(ckptd *handle, const char *path, const char *key, ckptd_ticket *ticket)
{
    return stock_save(handle, (ckptd_stock_file){.path = path, .key = key}, state.items,
                      state.count, ticket);
}

static ckptd_code end_and_wait(ckptd *handle)
{
    ckptd_ticket ticket = 0;
    TRY(ckptd_capture_end(handle, NULL, &ticket, &fixture_error));
    return ckptd_wait(handle, ticket, &fixture_error);
}

static void capture_both(ckptd *handle, int64_t step)
{
    begin(handle, step);
    cr_assert_eq(mkdir(inside("more"), 0700), 0);
    MUST(stage(handle, "model-00001-of-00001.safetensors", NULL, NULL));
    MUST(stage(handle, "more/state.pt", "own/key", NULL));
    tamper_write(inside("config.json"), "{}", 2);
    state_fill(&state, -1);
    MUST(end_and_wait(handle));
}

static void expect_both(int64_t step)
{
    stock_expect("run", "model", &state, step);
    stock_expect("run", "own/key", &state, step);
}

Test(captures, they_take_turns_with_saves_and_are_pruned_like_them)
{
    ckptd *handle = suite_open_keeping(2);
    capture_both(handle, 1);
    MUST(ckptd_save(handle, 2, NULL, 0, NULL, NULL, &fixture_error));
    for (int64_t step = 3; step <= 5; step++) {
        capture_both(handle, step);
    }
    job_close(handle);
    expect_both(5);
    cr_assert_neq(access("run/000003-step-3", F_OK), 0);
    cr_assert(tamper_holds("run/000004-step-4/config.json", "{}"));
}

Test(captures, files_larger_than_the_budget_pass_in_windows_and_outlast_a_daemon)
{
    setenv("CKPTD_MEMORY", "12M", 1);
    state_add_large(&state);
    ckptd *handle = job_open("run", NULL);
    failpoint_set(FAILPOINT_DIE_WRITING, 1);
    capture_both(handle, 1);
    cr_assert_not(failpoint_is_set(FAILPOINT_DIE_WRITING));
    job_close(handle);
    expect_both(1);
}

Test(captures, a_file_has_its_size_at_once_and_may_be_renamed_once_it_is_durable)
{
    ckptd *handle = job_open("run", NULL);
    begin(handle, 1);
    failpoint_set(FAILPOINT_STALL, 0);
    ckptd_ticket ticket = 0;
    MUST(stage(handle, "draft.pt", NULL, &ticket));
    struct stat before;
    struct stat after;
    cr_assert_eq(stat(inside("draft.pt"), &before), 0);
    failpoint_clear(FAILPOINT_STALL);
    MUST(ckptd_wait(handle, ticket, &fixture_error));
    cr_assert(stat(inside("draft.pt"), &after) == 0 && after.st_size == before.st_size);
    folder opened;
    MUST(folder_open(staging, &opened, &fixture_error));
    MUST(folder_rename(&opened, "draft.pt", "final.pt", &fixture_error));
    folder_close(&opened);
    MUST(end_and_wait(handle));
    job_close(handle);
    stock_expect("run", "final", &state, 1);
}

Test(captures, one_that_fails_or_is_given_up_leaves_nothing_and_the_next_works)
{
    ckptd *handle = job_open("run", NULL);
    begin(handle, 1);
    MUST_FAIL(end_and_wait(handle), CKPTD_ERR_INVALID, "no file was written");
    cr_assert_neq(access(staging, F_OK), 0);

    begin(handle, 2);
    failpoint_set(FAILPOINT_FULL, 0);
    MUST(stage(handle, "a.pt", NULL, NULL));
    MUST_FAIL(end_and_wait(handle), CKPTD_ERR_NO_SPACE, "writing a.pt");
    failpoint_clear(FAILPOINT_FULL);
    cr_assert_neq(access(staging, F_OK), 0);

    begin(handle, 3);
    MUST(stage(handle, "a.pt", NULL, NULL));
    ckptd_capture_abandon(handle, NULL);
    EVENTUALLY(access(staging, F_OK) != 0);

    capture_both(handle, 3);
    job_close(handle);
    job_expect_steps("run", "3");
    expect_both(3);
}

Test(captures, one_that_is_open_at_the_close_is_never_committed)
{
    ckptd *handle = job_open("run", NULL);
    begin(handle, 1);
    MUST(stage(handle, "a.pt", NULL, NULL));
    ckptd_close(handle, NULL);
    job_close(job_open("run", NULL));
    job_expect_steps("run", "");
    cr_assert_neq(access(staging, F_OK), 0);
}

Test(captures, calls_out_of_turn_and_bad_paths_are_refused)
{
    ckptd *handle = job_open("run", NULL);
    const char *path = NULL;
    MUST_FAIL(stage(handle, "a.pt", NULL, NULL), CKPTD_ERR_INVALID, "only during a capture");
    MUST_FAIL(end_and_wait(handle), CKPTD_ERR_INVALID, "no capture is open");
    MUST_FAIL(ckptd_capture_begin(handle, -1, &path, &fixture_error), CKPTD_ERR_INVALID, "-1");
    MUST_FAIL(ckptd_capture_begin(handle, 1, NULL, &fixture_error), CKPTD_ERR_INVALID, "nowhere");
    ckptd_capture_abandon(handle, "none is open");
    ckptd_capture_abandon(NULL, NULL);

    begin(handle, 1);
    MUST_FAIL(ckptd_capture_begin(handle, 2, &path, &fixture_error), CKPTD_ERR_INVALID,
              "open already");
    MUST_FAIL(stage(handle, "../a.pt", NULL, NULL), CKPTD_ERR_INVALID, "not a path below");
    MUST_FAIL(stage(handle, "manifest.json", NULL, NULL), CKPTD_ERR_INVALID, "uses that name");
    MUST_FAIL(stage(handle, "absent/a.pt", NULL, NULL), CKPTD_ERR_NOT_FOUND, "absent/a.pt");
    MUST_FAIL(stage(handle, "a.pt", "", NULL), CKPTD_ERR_INVALID, "the key");
    MUST_FAIL(stock_save(handle, (ckptd_stock_file){.path = "a.pt", .second_path = "b.pt"},
                         state.items, state.count, NULL),
              CKPTD_ERR_INVALID, "second_path");
    MUST(stage(handle, "a.pt", NULL, NULL));
    MUST(end_and_wait(handle));

    begin(handle, 2);
    MUST(stage(handle, "a.pt", NULL, NULL));
    const ckptd_save_options in_memory = {.struct_size = sizeof in_memory, .memory_only = 1};
    MUST_FAIL(ckptd_capture_end(handle, &in_memory, NULL, &fixture_error), CKPTD_ERR_INVALID,
              "memory_only");
    job_close(handle);
    cr_assert_neq(access(staging, F_OK), 0);
    job_expect_steps("run", "1");
    stock_expect("run", "a", &state, 1);
}

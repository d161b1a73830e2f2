/* Links in the run that name a checkpoint. */
#include <unistd.h>

#include "tests/integration/suite.h"
#include "tests/support/c/child.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/tamper.h"

static ckptd *handle;

static void begin(void)
{
    suite_begin_with_failpoints();
    handle = suite_open_keeping(1);
}

static void end(void)
{
    suite_close_and_end(handle);
}

TestSuite(labels, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static ckptd_code commit(int64_t step, const char *const *labels, size_t count)
{
    const ckptd_save_options options = {.labels = labels, .label_count = count};
    return ckptd_wait(handle, job_save_with(handle, &state, step, options), &fixture_error);
}

static void expect_link(const char *path, const char *target)
{
    char found[64] = "";
    cr_assert_gt(readlink(path, found, sizeof found - 1), 0, "%s is no link", path);
    cr_assert_str_eq(found, target);
}

Test(labels, one_is_a_relative_link_that_is_listed_and_can_be_read)
{
    MUST(commit(7, COMMAND("last", "best"), 2));
    expect_link("run/best", "000001-step-7");
    job_expect_run("run/best", &state, "7");
    ckptd_listing *listing = NULL;
    MUST(ckptd_list("run", &listing, &fixture_error));
    const ckptd_info *info = ckptd_listing_get(listing, 0);
    cr_assert(ckptd_listing_count(listing) == 1 && info->label_count == 2);
    cr_assert_str_eq(info->labels[0], "best");
    cr_assert_str_eq(info->labels[1], "last");
    ckptd_listing_free(listing);
}

Test(labels, one_protects_its_checkpoint_until_it_moves)
{
    MUST(commit(1, COMMAND("best"), 1));
    job_save(handle, &state, 2);
    job_commit(handle, &state, 3);
    job_expect_steps("run", "1 3");
    MUST(commit(4, COMMAND("best"), 1));
    expect_link("run/best", "000004-step-4");
    job_expect_steps("run", "4");
}

Test(labels, a_link_made_by_hand_protects_too)
{
    job_commit(handle, &state, 1);
    cr_assert_eq(symlink("000001-step-1", "run/mine"), 0);
    job_commit(handle, &state, 2);
    job_expect_steps("run", "1 2");
}

Test(labels, a_failed_save_moves_none)
{
    MUST(commit(1, COMMAND("best"), 1));
    failpoint_set(FAILPOINT_FULL, 0);
    MUST_FAIL(commit(2, COMMAND("best"), 1), CKPTD_ERR_NO_SPACE, "step 2");
    failpoint_clear(FAILPOINT_FULL);
    MUST(commit(2, COMMAND("other"), 1));
    expect_link("run/best", "000001-step-1");
}

Test(labels, something_foreign_in_the_way_is_kept_aside_with_a_warning)
{
    tamper_write("run/best", "mine", 4);
    tamper_write("run/best.stock", "older", 5);
    cr_assert_eq(symlink("../elsewhere", "run/last"), 0);
    MUST(commit(1, COMMAND("best", "last"), 2));
    MUST_HOLD(fixture_warnings, "kept as best.stock.2");
    MUST_HOLD(fixture_warnings, "kept as last.stock");
    expect_link("run/best", "000001-step-1");
    expect_link("run/last", "000001-step-1");
    cr_assert(tamper_holds("run/best.stock", "older"));
    cr_assert(tamper_holds("run/best.stock.2", "mine"));
    expect_link("run/last.stock", "../elsewhere");

    tamper_remove("run/best");
    tamper_write("run/best", "again", 5);
    MUST(commit(2, COMMAND("last"), 1));
    job_expect_run("run", &state, "2");
}

Test(labels, bad_names_are_refused_before_anything_is_saved)
{
    static const char *const names[] = {"", ".pending", "..", "a/b", "000009-step-9", "\xff", NULL};
    ckptd_save_options options = CKPTD_SAVE_OPTIONS_INIT;
    options.label_count = 1;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        options.labels = &names[i];
        MUST_FAIL(ckptd_save(handle, 1, NULL, 0, &options, NULL, &fixture_error), CKPTD_ERR_INVALID,
                  "label");
    }
    options.label_count = CKPTD_MAX_LABELS + 1;
    MUST_FAIL(ckptd_save(handle, 1, NULL, 0, &options, NULL, &fixture_error), CKPTD_ERR_LIMIT,
              "labels");
    cr_assert_eq(job_stats(handle).saves_accepted, 0);
}

/* What keep_last, keep_every and keep_best keep, as a job saves and with ckptd_prune. */
#include <math.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/integration/suite.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/tamper.h"

static ckptd *handle;

static void end(void)
{
    suite_close_and_end(handle);
}

TestSuite(retention, .init = suite_begin_with_failpoints, .fini = end, .timeout = TEST_LIMIT_S);

#define PACK "/rank-00000-00000.pack"

static void reopen(ckptd_options options)
{
    job_close(handle);
    options.struct_size = sizeof options;
    options.hooks = fixture_hooks();
    handle = job_open("run", &options);
}

static void commit_steps(int64_t first, int64_t last)
{
    for (int64_t step = first; step <= last; step++) {
        job_save(handle, &state, step);
    }
    job_wait(handle);
}

/* Steps from 1, each with its loss. */
static void commit_losses(const double *losses, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const ckptd_metric loss = {"loss", losses[i]};
        job_save_with(handle, &state, (int64_t)i + 1,
                      (ckptd_save_options){.metrics = &loss, .metric_count = 1});
    }
    job_wait(handle);
}

static ckptd_code prune(ckptd_prune_options options, size_t expected_count)
{
    ckptd_listing *removed = NULL;
    options.struct_size = sizeof options;
    const ckptd_code code = ckptd_prune("run", &options, &removed, &fixture_error);
    cr_assert_eq(ckptd_listing_count(removed), expected_count, "%zu were removed",
                 ckptd_listing_count(removed));
    ckptd_listing_free(removed);
    return code;
}

Test(retention, keep_every_keeps_multiples_and_the_newest)
{
    reopen((ckptd_options){.keep_every = 4});
    commit_steps(0, 10);
    job_expect_run("run", &state, "0 4 8 10");
    commit_steps(8, 9);
    job_expect_steps("run", "0 4 8 9");
    cr_assert_eq(access("run/000012-step-8", F_OK), 0);
}

Test(retention, the_best_stays_though_it_is_the_oldest_and_nan_is_never_best)
{
    reopen((ckptd_options){.keep_last = 2, .keep_best = 1, .best_metric = "loss"});
    commit_losses((double[]){1, NAN, 3, 2, 4, NAN}, 6);
    job_expect_steps("run", "1 5 6");
}

Test(retention, of_equals_the_first_is_best_and_max_turns_the_order)
{
    reopen((ckptd_options){.keep_best = 2, .best_metric = "loss", .best_mode = CKPTD_MAX});
    commit_losses((double[]){NAN, 5, 5, INFINITY, 5, -INFINITY}, 6);
    job_expect_steps("run", "2 4 6");
}

Test(retention, a_save_without_the_metric_is_warned_about_and_never_best)
{
    reopen((ckptd_options){.keep_best = 2, .best_metric = "loss"});
    commit_losses((double[]){9}, 1);
    commit_steps(2, 4);
    MUST_HOLD(fixture_warnings, "the metric 'loss', and step 2 is saved without it");
    job_expect_steps("run", "1 4");
}

Test(retention, a_rollback_goes_by_commit_order)
{
    reopen((ckptd_options){.keep_last = 3});
    for (int64_t step = 500; step <= 700; step += 100) {
        job_save(handle, &state, step);
    }
    reopen((ckptd_options){.keep_last = 3});
    const ckptd_read_options earlier = {.struct_size = sizeof earlier, .has_step = 1, .step = 500};
    MUST(ckptd_restore(handle, state.items, state.count, &earlier, NULL, &fixture_error));
    commit_steps(550, 551);
    job_expect_steps("run", "700 550 551");
    job_expect_latest(handle, &state, 551);
    cr_assert_null(strstr(fixture_warnings, "lineage"), "%s", fixture_warnings);
}

Test(retention, a_mistaken_relaunch_never_prunes_the_run_even_once_it_is_resumed)
{
    reopen((ckptd_options){.keep_last = 3});
    commit_steps(89998, 90000);
    reopen((ckptd_options){.keep_last = 3});
    commit_steps(0, 4);
    MUST_HOLD(fixture_warnings, "is at step 90000");
    reopen((ckptd_options){.keep_last = 1});
    job_expect_latest(handle, &state, 4);
    commit_steps(90001, 90001);
    job_expect_run("run", &state, "89998 89999 90000 90001");
}

Test(retention, nothing_foreign_is_touched)
{
    reopen((ckptd_options){.keep_last = 1});
    cr_assert(mkdir("outside", 0700) == 0 && mkdir("run/logs", 0700) == 0);
    tamper_write("outside/data", "mine", 4);
    tamper_write("run/000001-step-1", "mine", 4);
    cr_assert_eq(symlink("../outside", "run/000002-step-2"), 0);
    commit_steps(3, 3);
    cr_assert_eq(symlink("../../outside", "run/000003-step-3/link"), 0);
    commit_steps(4, 5);
    reopen(CKPTD_OPTIONS_INIT);
    job_expect_run("run", &state, "5");
    cr_assert(tamper_holds("run/000001-step-1", "mine"));
    cr_assert(tamper_holds("run/000002-step-2/data", "mine"));
    cr_assert_eq(access("run/logs", F_OK), 0);
}

static void move_second_to_archive(void)
{
    reopen(CKPTD_OPTIONS_INIT);
    commit_steps(1, 2);
    cr_assert_eq(rename("run/000002-step-2", "archived"), 0);
    cr_assert_eq(symlink("../archived", "run/000002-step-2"), 0);
    reopen((ckptd_options){.keep_last = 1});
}

Test(retention, a_link_to_a_checkpoint_is_read_and_never_pruned)
{
    move_second_to_archive();
    job_expect_latest(handle, &state, 2);
    commit_steps(3, 4);
    MUST(prune((ckptd_prune_options){.keep_last = 1}, 0));
    job_expect_run("run", &state, "2 4");
}

Test(retention, a_dangling_link_is_not_passed_over)
{
    move_second_to_archive();
    cr_assert_eq(rename("archived", "unmounted"), 0);
    MUST_FAIL(ckptd_restore(handle, state.items, state.count, NULL, NULL, &fixture_error),
              CKPTD_ERR_UNSUPPORTED, "000002-step-2");
    MUST_FAIL(prune((ckptd_prune_options){.keep_last = 1}, 0), CKPTD_ERR_UNSUPPORTED, "link");
}

Test(retention, a_checkpoint_with_a_missing_or_short_pack_does_not_count)
{
    reopen((ckptd_options){.keep_last = 2});
    commit_steps(1, 2);
    tamper_remove("run/000002-step-2" PACK);
    commit_steps(3, 3);
    job_expect_steps("run", "1 2 3");
    cr_assert_eq(truncate("run/000003-step-3" PACK, 10), 0);
    commit_steps(4, 4);
    job_expect_steps("run", "1 2 3 4");
    commit_steps(5, 5);
    job_expect_run("run", &state, "4 5");
}

Test(retention, one_that_restore_fell_back_past_does_not_count)
{
    reopen((ckptd_options){.keep_last = 2});
    commit_steps(1, 2);
    tamper_flip("run/000002-step-2" PACK, 1000);
    reopen((ckptd_options){.keep_last = 2});
    job_expect_latest(handle, &state, 1);
    commit_steps(3, 3);
    job_expect_steps("run", "1 2 3");
    MUST(prune(CKPTD_PRUNE_OPTIONS_INIT, 0));
    MUST(prune((ckptd_prune_options){.keep_last = 2}, 0));
    commit_steps(4, 4);
    job_expect_run("run", &state, "3 4");
}

Test(retention, what_cannot_be_parsed_is_neither_counted_nor_deleted)
{
    reopen((ckptd_options){.keep_last = 2});
    commit_steps(1, 2);
    tamper_flip("run/000002-step-2/manifest.json", 50);
    commit_steps(3, 3);
    job_expect_steps("run", "1 2 3");
    commit_steps(4, 5);
    job_expect_steps("run", "2 4 5");
}

Test(retention, prune_applies_a_policy_beside_a_live_job)
{
    reopen(CKPTD_OPTIONS_INIT);
    commit_losses((double[]){5, 1, 5, 5, 5, 5, 5}, 7);
    MUST(prune(CKPTD_PRUNE_OPTIONS_INIT, 0));
    ckptd_prune_options options = {
        .keep_last = 2, .keep_every = 4, .keep_best = 1, .best_metric = "loss", .dry_run = 1};
    MUST(prune(options, 3));
    job_expect_steps("run", "1 2 3 4 5 6 7");
    options.dry_run = 0;
    MUST(prune(options, 3));
    commit_steps(8, 8);
    reopen(CKPTD_OPTIONS_INIT);
    job_expect_run("run", &state, "2 4 6 7 8");
}

Test(retention, prune_keeps_to_one_lineage)
{
    reopen(CKPTD_OPTIONS_INIT);
    commit_steps(11, 13);
    reopen(CKPTD_OPTIONS_INIT);
    commit_steps(1, 2);
    MUST(prune((ckptd_prune_options){.keep_last = 1}, 1));
    job_expect_steps("run", "11 12 13 2");
    MUST(prune((ckptd_prune_options){.keep_last = 1, .lineage = 1}, 2));
    job_expect_run("run", &state, "13 2");
    MUST_FAIL(prune((ckptd_prune_options){.keep_last = 1, .lineage = 9}, 0), CKPTD_ERR_NOT_FOUND,
              "lineage 9");
}

Test(retention, prune_refuses_what_would_lose_the_wrong_checkpoints)
{
    reopen(CKPTD_OPTIONS_INIT);
    MUST_FAIL(prune((ckptd_prune_options){.keep_last = 1}, 0), CKPTD_ERR_EMPTY, "run");
    commit_losses((double[]){1, 2}, 2);
    MUST_FAIL(prune((ckptd_prune_options){.keep_best = 1, .best_metric = "lsos"}, 0),
              CKPTD_ERR_INVALID, "'lsos'");
    MUST_FAIL(
        prune((ckptd_prune_options){.keep_best = 1, .best_metric = "loss", .best_mode = 2}, 0),
        CKPTD_ERR_INVALID, "best_mode");
    MUST_FAIL(ckptd_prune("run/000001-step-1", NULL, NULL, &fixture_error), CKPTD_ERR_INVALID,
              "not a run");
    tamper_flip("run/000002-step-2" PACK, 1000);
    MUST_FAIL(prune((ckptd_prune_options){.keep_last = 1}, 0), CKPTD_ERR_DAMAGED,
              "nothing was pruned");
    job_expect_steps("run", "1 2");
}

Test(retention, prune_wants_the_metric_in_the_lineage_that_it_prunes)
{
    reopen(CKPTD_OPTIONS_INIT);
    commit_losses((double[]){1, 2}, 2);
    reopen(CKPTD_OPTIONS_INIT);
    commit_steps(0, 1);
    MUST_FAIL(prune((ckptd_prune_options){.keep_best = 1, .best_metric = "loss"}, 0),
              CKPTD_ERR_INVALID, "'loss'");
}

/* Ranks that do not all save, and directories that they do not all see. */
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/integration/ranks/team.h"
#include "tests/support/c/child.h"

TEAM_SUITE(absence);

Test(absence, a_save_by_some_ranks_times_out_naming_the_others)
{
    ckptd_options options = job_options();
    options.timeout_ms = 2000;
    team_open(4, &options);
    team_save_one(0, 1);
    team_save_one(1, 1);
    for (uint32_t rank = 0; rank < 2; rank++) {
        MUST_FAIL(ckptd_wait(team[rank], CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_RANKS,
                  "no part from ranks 2-3, of 4");
    }
    team_save_one(2, 1);
    MUST_FAIL(ckptd_wait(team[2], CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_RANKS, "ranks 2-3");
    team_commit(2);
    job_expect_steps("run", "2");
}

Test(absence, a_step_that_one_rank_skips_fails_before_the_timeout)
{
    team_open(2, NULL);
    EACH_RANK (saver) {
        const int64_t step = 10 * saver + 1;
        team_save_one(saver, step);
        team_save_one(1 - saver, step + 1);
        MUST_FAIL(ckptd_wait(team[saver], CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_RANKS,
                  saver == 0 ? "rank 0 saved this step, but rank 1 went on to step 2"
                             : "rank 1 saved this step, but rank 0 went on to step 12");
        team_save_one(saver, step + 1);
        team_wait();
    }
    job_expect_steps("run", "2 12");
    team_expect_latest(12, 2);
}

static void capture_one(uint32_t rank, int64_t step)
{
    const char *staging = NULL;
    char path[PATH_MAX];
    MUST(ckptd_capture_begin(team[rank], step, &staging, &fixture_error));
    snprintf(path, sizeof path, "%s/of-%u", staging, rank);
    team_touch(path);
    MUST(ckptd_capture_end(team[rank], NULL, NULL, &fixture_error));
}

Test(absence, so_does_a_capture_that_one_rank_skips)
{
    team_open(2, NULL);
    EACH_RANK (saver) {
        const int64_t step = 10 * saver + 1;
        capture_one(saver, step);
        capture_one(1 - saver, step + 1);
        MUST_FAIL(ckptd_wait(team[saver], CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_RANKS,
                  saver == 0 ? "rank 1 went on to step 2" : "rank 0 went on to step 12");
        capture_one(saver, step + 1);
        team_wait();
    }
    job_expect_steps("run", "2 12");
    cr_assert(team_count_files("run/*/of-*") == 4 && team_count_files("run/*/.draft*") == 0);
}

Test(absence, a_rank_that_closes_is_named)
{
    for (uint32_t leaver = 0; leaver < 2; leaver++) {
        team_open(2, NULL);
        team_commit(10 * leaver);
        job_close(team[leaver]);
        team[leaver] = NULL;
        team_save_one(1 - leaver, 10 * leaver + 1);
        MUST_FAIL(ckptd_wait(team[1 - leaver], CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_RANKS,
                  leaver == 0 ? "rank 0 closed the run" : "rank 1 closed the run");
    }
    job_expect_steps("run", "0 10");
}

Test(absence, a_rank_that_dies_is_named)
{
    child_expect(COMMAND(LAUNCHER_PATH, "1", "cx"), 1, "rank 1 closed the run or died");
    team_open(2, NULL);
    job_expect_steps("run", "");
    team_commit(1);
}

Test(absence, a_directory_that_is_not_shared_is_refused_on_opening)
{
    team_open(2, NULL);
    ckptd_options options = team_options(0, NULL);
    ckptd *stranger = job_open("other", &options); /* whose epoch has the same number */
    options = team_options(1, NULL);
    options.timeout_ms = 100;
    ckptd *handle = NULL;
    MUST_FAIL(ckptd_open("other", &options, &handle, &fixture_error), CKPTD_ERR_RANKS,
              "other is not shared with rank 0");
    MUST_FAIL(ckptd_open("new", &options, &handle, &fixture_error), CKPTD_ERR_RANKS,
              "new is not shared with rank 0");
    job_close(stranger);
}

Test(absence, places_and_options_that_cannot_work_are_refused)
{
    team_open(2, NULL);
    ckptd *handle = NULL;
    ckptd_options options = team_options(2, NULL);
    MUST_FAIL(ckptd_open("run", &options, &handle, &fixture_error), CKPTD_ERR_INVALID, "no rank 2");
    options.world_size = 3;
    MUST_FAIL(ckptd_open("run", &options, &handle, &fixture_error), CKPTD_ERR_INVALID,
              "3 here, and 2 on rank 0");
    options.on_busy = CKPTD_BUSY_SKIP;
    MUST_FAIL(ckptd_open("run", &options, &handle, &fixture_error), CKPTD_ERR_INVALID, "skipping");
    options.epoch = 0;
    MUST_FAIL(ckptd_open("run", &options, &handle, &fixture_error), CKPTD_ERR_INVALID,
              "ckptd_epoch");

    ckptd_save_options saving = CKPTD_SAVE_OPTIONS_INIT;
    saving.memory_only = 1;
    MUST_FAIL(ckptd_save(team[0], 1, NULL, 0, &saving, NULL, &fixture_error), CKPTD_ERR_INVALID,
              "one rank only");
    team_parts[0].items[1].replicas = 3;
    MUST_FAIL(ckptd_prepare(team[0], team_parts[0].items, 3, 0, &fixture_error), CKPTD_ERR_INVALID,
              "'shared': it cannot be replica 0 of 3");
}

Test(absence, a_save_that_one_rank_refused_is_not_joined_with_its_next_try)
{
    team_open(2, NULL);
    const ckptd_ticket first = team_save_one(0, 5);
    MUST_FAIL(ckptd_save(team[1], 5, NULL, 1, NULL, NULL, &fixture_error), CKPTD_ERR_INVALID,
              "NULL");
    team_save(5);
    MUST_FAIL(ckptd_wait(team[0], first, &fixture_error), CKPTD_ERR_RANKS, "without it");
    team_wait();
    job_expect_steps("run", "5");
}

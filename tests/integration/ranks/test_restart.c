/* A job that starts again: what it finds, and how its ranks agree on it. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/integration/ranks/team.h"
#include "tests/support/c/child.h"
#include "tests/support/c/tamper.h"

TEAM_SUITE(restart);

static int open_the_gate(void *user)
{
    unlink(user);
    return 0;
}

Test(restart, it_waits_for_a_daemon_that_still_writes_and_reads_from_its_memory)
{
    team_touch("node1.index");
    child_expect(COMMAND(LAUNCHER_PATH, "5", "dd"), 0, "");
    team_await_file("node1.held");
    ckptd_options options = job_options();
    options.hooks.interrupted = open_the_gate;
    options.hooks.user = "node1.index";
    team_open(2, &options);
    team_expect_latest(5, 2);
    /* Its rows and its own, and on rank 0 the replica that it wrote. */
    cr_assert_eq(job_stats(team[0]).restored_from_memory_bytes, (4 * 300 + 500) * 4 + 64);
    cr_assert_eq(job_stats(team[1]).restored_from_memory_bytes, 3 * 300 * 4 + 64);
    team_commit(6);
    job_expect_steps("run", "5 6");
}

/* A dead job's daemon hangs at the gate while a new job opens and saves, and then it goes on. */
static void overtake(uint32_t node, const char *gate, const char *steps)
{
    team_touch(gate);
    child_expect(COMMAND(LAUNCHER_PATH, "5", "dd"), 0, "");
    team_await_file("node?.held");
    team_await_file("run/.pending/1/step-5-0/rank-00000.jsonl");
    ckptd_options options = job_options();
    options.timeout_ms = 500;
    team_size = 1;
    options = team_options(0, &options);
    job_close(job_open("run", &options));
    MUST_HOLD(fixture_warnings, "made no progress");
    job_expect_steps("run", steps);

    unlink(gate);
    cr_assert_eq(fixture_signal(team_daemon_pid(node), SIGTERM), 0);
    job_expect_steps("run", steps);
    team_open(2, NULL);
    job_expect_steps("run", steps);
}

Test(restart, a_save_whose_part_hangs_is_dropped_whole_and_for_good)
{
    overtake(1, "node1.index", "");
    MUST_HOLD(fixture_warnings, "'step-5-0' of an earlier job (epoch 1) is dropped");
    cr_assert_eq(team_count_files("run/.pending/*/*/"), 0);
    team_commit(5);
    team_expect_latest(5, 2);
}

Test(restart, a_complete_save_is_committed_once_though_its_daemon_wakes_later)
{
    overtake(0, "node0.commit", "5");
    team_expect_latest(5, 2);
}

Test(restart, a_stale_daemon_neither_commits_nor_prunes)
{
    ckptd_options options = job_options();
    options.keep_last = 1;
    team_open(2, &options);
    team_commit(1);
    team_touch("node0.commit");
    team_save(2);
    team_await_file("node0.held");
    cr_assert_eq(rename("run/.pending/1", "run/.pending/1.fenced"), 0); /* as a new job does */
    unlink("node0.commit");
    EACH_RANK (rank) {
        MUST_FAIL(ckptd_wait(team[rank], CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_FENCED,
                  "a newer job");
    }
    job_expect_steps("run", "1");
}

Test(restart, a_complete_save_whose_shards_do_not_fit_is_not_salvaged)
{
    team_open(2, NULL);
    team_commit(1);
    team_close();
    cr_assert_eq(rename("run/000001-step-1", "run/.pending/1/step-1-0"), 0);
    tamper_edit("run/.pending/1/step-1-0/rank-00001.jsonl", "\"offset\":[4,", "\"offset\":[3,");
    team_open(2, NULL);
    job_expect_steps("run", "");
    MUST_HOLD(fixture_warnings, "is dropped: the shards of tensor 'weight' overlap");
}

static ckptd_code restore(uint32_t rank, uint64_t commit, uint64_t before_commit, int64_t *step)
{
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.commit = commit;
    options.before_commit = before_commit;
    const test_state *own = &team_parts[rank];
    return ckptd_restore(team[rank], own->items, own->count, &options, step, &fixture_error);
}

Test(restart, ranks_fall_back_together_when_one_ranks_part_is_damaged)
{
    team_open(2, NULL);
    team_save(1);
    team_commit(2);
    tamper_flip("run/000002-step-2/rank-00001-00000.pack", 100);
    team_open(2, NULL);
    int64_t step = 0;
    MUST(restore(0, 0, 0, &step));
    cr_assert_eq(step, 2);
    MUST_FAIL(restore(1, 2, 0, &step), CKPTD_ERR_DAMAGED, "rank-00001-00000.pack");
    MUST_FAIL(restore(1, 0, 0, &step), CKPTD_ERR_DAMAGED, "rank-00001-00000.pack");
    EACH_RANK (rank) {
        MUST(restore(rank, rank == 0 ? 0 : 1, rank == 0 ? 2 : 0, &step));
        cr_assert(step == 1 && parts_hold(&team_parts[rank], 1, rank));
    }
    MUST_FAIL(restore(0, 0, 1, &step), CKPTD_ERR_DAMAGED, "none before commit 1");
}

static int show_checkpoint(void *user)
{
    (void)user;
    rename("hidden", "run/000002-step-2");
    return 0;
}

Test(restart, a_rank_waits_to_see_the_checkpoint_that_rank_zero_chose)
{
    ckptd_options options = job_options();
    options.hooks.interrupted = show_checkpoint;
    team_open(2, &options);
    team_save(1);
    team_commit(2);
    cr_assert_eq(rename("run/000002-step-2", "hidden"), 0);
    int64_t step = 0;
    MUST(restore(1, 2, 0, &step));
    cr_assert_eq(step, 2);

    ckptd_read_options absent = CKPTD_READ_OPTIONS_INIT;
    absent.commit = 3;
    absent.timeout_ms = 50;
    MUST_FAIL(ckptd_restore(team[1], NULL, 0, &absent, NULL, &fixture_error), CKPTD_ERR_NOT_FOUND,
              "commit number 3");
}

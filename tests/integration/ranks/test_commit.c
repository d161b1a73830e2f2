/* The commit across daemons, when they die and when the directory misleads them. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/repo/recovery.h"
#include "tests/integration/ranks/team.h"
#include "tests/support/c/child.h"
#include "tests/support/c/tamper.h"

TEAM_SUITE(commit);

Test(commit, two_processes_save_one_checkpoint)
{
    child_expect(COMMAND(LAUNCHER_PATH, "5", "cc"), 0, "");
    cr_assert_neq(team_daemon_pid(0), team_daemon_pid(1));
    job_expect_steps("run", "5");
    MUST(job_verify("run"));
    test_state whole = parts_usual(0, 1);
    MUST(team_read(&whole, 1));
    cr_assert(parts_hold(&whole, 5, 1));
    state_free(&whole);
}

Test(commit, it_completes_with_every_trainer_dead)
{
    team_touch("node1.index");
    child_expect(COMMAND(LAUNCHER_PATH, "5", "dd"), 0, "");
    team_await_file("node1.held");
    job_expect_steps("run", "");
    unlink("node1.index");
    team_await_file("run/000001-step-5");
    MUST(job_verify("run"));
}

static ckptd_save_options with_extras(const char *const *label_name, const ckptd_file *side)
{
    ckptd_save_options options = CKPTD_SAVE_OPTIONS_INIT;
    options.labels = label_name;
    options.label_count = 1;
    options.files = side;
    options.file_count = 1;
    return options;
}

/* Each rank offers a label and a side file, of which only rank 0's count. */
static void save_with_extras(uint32_t rank, int64_t step)
{
    const char *const label_name = rank == 0 ? "best" : "ignored";
    const ckptd_file side = {"config.json", rank == 0 ? "zero" : "else", 4};
    const ckptd_save_options options = with_extras(&label_name, &side);
    const test_state *own = &team_parts[rank];
    parts_fill(own, step, rank);
    MUST(ckptd_save(team[rank], step, own->items, own->count, &options, NULL, &fixture_error));
}

static void expect_extras(void)
{
    buffer side = tamper_read("run/best/config.json");
    cr_assert_str_eq(side.data, "zero");
    buffer_free(&side);
    cr_assert_eq(team_count_files("run/ignored"), 0);
    cr_assert_eq(team_count_files("run/best/.draft*"), 0);
    MUST(job_verify("run/best"));
}

Test(commit, retention_labels_side_files_and_removals_are_rank_zeros)
{
    ckptd_options options = job_options();
    options.keep_last = 2;
    team_open(2, &options);
    save_with_extras(1, 1);
    save_with_extras(0, 1);
    team_save(2);
    team_save(3);
    team_save(4);
    team_save(4);
    team_wait();
    job_expect_steps("run", "1 4 4");
    expect_extras();
    ckptd_removal removal = CKPTD_REMOVAL_INIT;
    removal.step = 1;
    for (uint32_t rank = 2; rank-- > 0;) {
        MUST(ckptd_remove(team[rank], &removal, NULL, &fixture_error));
        team_wait();
        job_expect_steps("run", rank == 0 ? "4 4" : "1 4 4");
    }
    team_commit(5);
    team_expect_latest(5, 2);
}

static void kill_at(uint32_t node, const char *gate, int64_t step)
{
    team_touch(gate);
    save_with_extras(0, step);
    save_with_extras(1, step);
    team_await_file("node?.held");
    const pid_t pid = team_daemon_pid(node);
    fixture_signal(pid, SIGSTOP);
    unlink(gate);
    unlink(node == 0 ? "node0.held" : "node1.held");
    fixture_signal(pid, SIGKILL);
    team_wait();
    expect_extras();
}

Test(commit, a_daemon_that_is_killed_at_work_is_replaced)
{
    team_open(2, NULL);
    kill_at(0, "node0.index", 1);
    kill_at(1, "node1.index", 2);
    kill_at(0, "node0.commit", 3);
    job_expect_steps("run", "1 2 3");
    team_expect_latest(3, 2);
}

/* With its slots used again, the trainer could no longer send the first save. */
Test(commit, a_daemon_that_is_killed_after_releasing_its_part_is_replaced)
{
    team_open(2, NULL);
    EACH_RANK (first) {
        for (int64_t step = 1; step <= 3; step++) {
            team_save_one(first, 10 * first + step);
        }
        fixture_signal(team_daemon_pid(first), SIGKILL);
        for (int64_t step = 1; step <= 3; step++) {
            team_save_one(1 - first, 10 * first + step);
        }
        team_wait();
    }
    job_expect_steps("run", "1 2 3 11 12 13");
    test_state whole = parts_usual(0, 1);
    for (int64_t step = 1; step <= 11; step += 10) {
        ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
        options.step = step;
        options.has_step = 1;
        MUST(ckptd_restore(team[1], whole.items, whole.count, &options, NULL, &fixture_error));
        cr_assert(parts_hold(&whole, step, 1));
    }
    state_free(&whole);
}

static void commit_fail_and_commit(void)
{
    team_open(2, NULL);
    team_commit(1);
    team_parts[1].items[0].dtype = CKPTD_UINT32;
    team_save(2);
    team_expect_failure(CKPTD_ERR_MISMATCH, "'weight'");
    team_parts[1].items[0].dtype = CKPTD_INT32;
    team_commit(3);
    job_expect_steps("run", "1 3");
    team_expect_latest(3, 2);
}

Test(commit, names_may_show_up_late)
{
    team_touch("node0.late");
    team_touch("node1.late");
    commit_fail_and_commit();
}

Test(commit, a_rename_may_be_done_and_reported_as_failed)
{
    team_touch("node0.lies");
    team_touch("node1.lies");
    commit_fail_and_commit();
}

Test(commit, a_new_daemon_waits_to_see_a_commit_that_shows_up_late)
{
    team_touch("node1.late");
    team_open(2, NULL);
    team_save_one(1, 1);
    team_save_one(1, 2);
    team_save_one(1, 3);
    const pid_t pid = team_daemon_pid(1);
    fixture_signal(pid, SIGSTOP);
    MUST(ckptd_wait(team[0], team_save_one(0, 1), &fixture_error));
    fixture_signal(pid, SIGKILL);
    team_save_one(0, 2);
    team_save_one(0, 3);
    team_wait();
    job_expect_steps("run", "1 2 3");
}

Test(commit, a_new_folder_in_a_failed_ones_place_is_not_committed)
{
    ckptd_options options = job_options();
    options.keep_last = 1;
    team_open(2, &options);
    team_commit(1);
    team_touch("node0.commit");
    team_save(2);
    team_await_file("node0.held");
    const pid_t pid = team_daemon_pid(1);
    fixture_signal(pid, SIGSTOP);
    cr_assert_eq(rename("run/.pending/1/step-2-0", "taken"), 0);
    cr_assert_eq(mkdir("run/.pending/1/step-2-0", 0700), 0);
    unlink("node0.commit");
    const ckptd_code code = ckptd_wait(team[0], CKPTD_ALL_SAVES, NULL);
    fixture_signal(pid, SIGCONT);
    cr_assert_eq(code, CKPTD_ERR_RANKS);
    MUST_FAIL(ckptd_wait(team[1], CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_RANKS,
              "during the commit");
    job_expect_steps("run", "1");
}

/* As a job on another node does when it opens the run. */
static void settle_from_elsewhere(void)
{
    char signature[129];
    snprintf(signature, sizeof signature, "%-10u %-116s\n", 1U, "elsewhere 1");
    tamper_write("run/.pending/1/live", signature, sizeof signature - 1);
    folder run;
    folder pending;
    catalog list = {0};
    uint64_t standing = 0;
    MUST(folder_open("run", &run, &fixture_error));
    MUST(folder_open_in(&run, NAME_PENDING, &pending, &fixture_error));
    MUST(recovery_settle(&run, &list, &pending, 1, &(ckptd_hooks){0}, &standing, &fixture_error));
    cr_assert_eq(standing, 1);
    catalog_free(&list);
    folder_close(&pending);
    folder_close(&run);
}

Test(commit, a_stalled_job_goes_on_after_another_has_committed_its_save)
{
    team_open(2, NULL);
    team_commit(1);
    team_touch("node0.commit");
    team_save(2);
    team_await_file("node0.held");
    settle_from_elsewhere();
    job_expect_steps("run", "1 2");
    unlink("node0.commit");
    team_wait();
    team_commit(3);
    job_expect_steps("run", "1 2 3");
    team_expect_latest(3, 2);
}

Test(commit, a_budget_too_small_for_a_nodes_ranks_starves_none)
{
    setenv("CKPTD_MEMORY", "30M", 1);
    team_nodes = 1;
    team_open(3, NULL);
    EACH_RANK (rank) {
        state_add(&team_parts[rank], "large", CKPTD_COMPLEX128, 800000);
    }
    team_save(1);
    team_commit(2);
    cr_assert_eq(job_stats(team[0]).saves_windowed, 0);
    cr_assert_eq(job_stats(team[2]).saves_windowed, 2);
    job_expect_steps("run", "1 2");
    team_expect_latest(2, 3);
}

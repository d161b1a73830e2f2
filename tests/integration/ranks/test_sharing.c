/* Shards that must tile their tensor, replicas that one rank writes, and each rank's own state. */
#include <stdio.h>

#include "common/util/size.h"
#include "tests/integration/ranks/team.h"
#include "tests/support/c/child.h"

TEAM_SUITE(sharing);

static void expect_refusal(int64_t step, const char *words)
{
    team_save(step);
    team_expect_failure(CKPTD_ERR_MISMATCH, words);
    team_clear_parts();
}

Test(sharing, shards_that_do_not_tile_fail_every_rank_and_later_saves_work)
{
    static const struct {
        uint64_t shape[2];
        uint64_t offset[2];
        uint64_t extent[2];
        const char *words;
    } cases[] = {
        {{4, 4}, {3, 0}, {1, 4}, "'w' leave a gap: they have 12 of its 16"},
        {{4, 4}, {0, 0}, {0, 0}, "'w' leave a gap: they have 8 of its 16"},
        {{4, 4}, {1, 0}, {3, 4}, "'w' overlap"},
        {{4, 4}, {1, 0}, {2, 4}, "'w' overlap, and leave a gap elsewhere"},
        {{4, 4}, {0, 0}, {2, 4}, "'w' overlap, and leave a gap elsewhere"},
        {{4, 4}, {0, 2}, {4, 2}, "'w' overlap, and leave a gap elsewhere"},
        {{8, 2}, {4, 0}, {4, 2}, "'w' is int32[8, 2] on rank 1"},
    };
    team_open(2, NULL);
    team_clear_parts();
    int64_t step = 0;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        parts_add_rows(&team_parts[0], "w", DIMS(4, 4), 0, 2);
        parts_add_box(&team_parts[1], "w", cases[i].shape, cases[i].offset, cases[i].extent);
        expect_refusal(++step, cases[i].words);
    }
    parts_add_range(&team_parts[0], "w", DIMS(4, 4), 0, 9);
    parts_add_range(&team_parts[1], "w", DIMS(4, 4), 8, 7);
    expect_refusal(++step, "'w' overlap, and leave a gap elsewhere");
    parts_add_range(&team_parts[0], "w", DIMS(4, 4), 0, 8);
    parts_add_rows(&team_parts[1], "w", DIMS(4, 4), 1, 2);
    expect_refusal(++step, "'w' has both boxes and ranges");
    parts_add_rows(&team_parts[0], "w", DIMS(4, 4), 0, 2);
    parts_add_rows(&team_parts[1], "w", DIMS(4, 4), 1, 2)->dtype = CKPTD_UINT32;
    expect_refusal(++step, "'w' is uint32[4, 4] on rank 1");
    job_expect_steps("run", "");

    EACH_RANK (rank) {
        team_parts[rank] = parts_usual(rank, 2);
    }
    team_commit(step);
    team_expect_latest(step, 2);
}

Test(sharing, ranks_must_tie_the_same_sharded_tensors)
{
    team_open(2, NULL);
    team_clear_parts();
    for (int64_t step = 0; step < 2; step++) {
        EACH_RANK (rank) {
            parts_add_rows(&team_parts[rank], "a", DIMS(1, 4), rank, 2);
            parts_add_rows(&team_parts[rank], "b", DIMS(1, 4), rank, 2);
        }
        if (step == 0) {
            parts_add_rows(&team_parts[0], "c", DIMS(1, 4), 0, 2);
        } else {
            parts_add_alias(&team_parts[0], "c", "b");
        }
        parts_add_alias(&team_parts[1], "c", "a");
        expect_refusal(step, step == 0 ? "'c' is an alias on rank 1, and a shard on another"
                                       : "'c' is an alias on rank 0, and an alias of something");
    }
}

Test(sharing, of_replicas_that_have_drifted_all_ranks_get_those_of_number_0)
{
    team_open(3, NULL);
    team_clear_parts();
    EACH_RANK (rank) {
        test_state *own = &team_parts[rank];
        parts_replicate(state_add(own, rank == 0 ? "a" : "b", CKPTD_INT32, 900), 2 - rank, 3, 0);
        parts_replicate(state_add(own, rank == 0 ? "b" : "a", CKPTD_INT32, 900), 2 - rank, 3, 0);
        parts_fill(own, 10 + rank, 0);
        MUST(ckptd_save(team[rank], 1, own->items, own->count, NULL, NULL, &fixture_error));
    }
    team_wait();
    EACH_RANK (rank) {
        parts_fill(&team_parts[rank], 0, 0);
        MUST(team_read(&team_parts[rank], rank));
        cr_assert(parts_hold(&team_parts[rank], 12, 0), "rank %u", rank);
    }
}

Test(sharing, replicas_need_one_layout_and_one_writer)
{
    team_open(2, NULL);
    team_clear_parts();
    EACH_RANK (rank) {
        parts_replicate(state_add(&team_parts[rank], "a", CKPTD_INT32, 9), 0, 2, 0);
    }
    expect_refusal(0, "'a' is a replica on rank 0, but 2 ranks of its group wrote it");
    parts_replicate(state_add(&team_parts[1], "a", CKPTD_INT32, 9), 1, 2, 0);
    expect_refusal(1, "'a' is a replica on rank 1, but 0 ranks of its group wrote it");
    EACH_RANK (rank) {
        parts_replicate(state_add(&team_parts[rank], "a", CKPTD_INT32, 900 + rank), rank, 2, 0);
    }
    expect_refusal(2, "'a' is int32[901] on rank 1");
    job_expect_steps("run", "");
}

Test(sharing, replicas_are_written_by_number_0_alone)
{
    enum { TENSORS = 12, TENSOR_BYTES = 100000 };
    team_open(3, NULL);
    team_clear_parts();
    EACH_RANK (rank) {
        for (unsigned i = 0; i <= TENSORS; i++) {
            char name[16];
            snprintf(name, sizeof name, "t%u", i);
            parts_replicate(
                state_add(&team_parts[rank], name, CKPTD_UINT8, i < TENSORS ? TENSOR_BYTES : 0),
                rank, 3, 0);
        }
    }
    team_commit(1);
    cr_assert_eq(team_count_files("run/000001-step-1/*.pack"), 1);
    cr_assert_eq(team_count_files("run/000001-step-1/rank-00000-*.pack"), 1);
    cr_assert_eq(job_stats(team[2]).last_raw_bytes, TENSORS * TENSOR_BYTES);
    team_expect_latest(1, 3);
    MUST(job_verify("run"));
}

Test(sharing, a_mesh_has_replicated_shards_subgroups_and_aliases_of_both)
{
    team_open(4, NULL);
    team_clear_parts();
    EACH_RANK (rank) {
        test_state *own = &team_parts[rank];
        parts_replicate(parts_add_rows(own, "a", DIMS(5, 100), rank % 2, 2), rank / 2, 2, rank % 2);
        parts_replicate(parts_add_rows(own, "b", DIMS(1, 100), rank % 2, 2), rank / 2, 2, rank % 2);
        parts_replicate(state_add(own, "own", CKPTD_INT32, 400), rank % 2, 2, 2 + rank / 2);
        parts_add_alias(own, "tied_a", "a");
        parts_add_alias(own, "tied_own", "own");
        parts_fill(own, 1, rank / 2);
        MUST(ckptd_save(team[rank], 1, own->items, own->count, NULL, NULL, &fixture_error));
    }
    team_wait();
    cr_assert_eq(job_stats(team[0]).last_raw_bytes, (500 + 100 + 2 * 400) * sizeof(int32_t));
    EACH_RANK (rank) {
        test_state wanted = {0};
        parts_add_range(&wanted, "tied_a", DIMS(5, 100), 0, 500);
        parts_add_range(&wanted, "b", DIMS(1, 100), 0, 100);
        state_add(&wanted, "tied_own", CKPTD_INT32, 400);
        MUST(team_read(&wanted, rank));
        wanted.items[0].name = "a";
        wanted.items[2].name = "own";
        cr_assert(parts_hold(&wanted, 1, rank / 2), "rank %u", rank);
        state_free(&wanted);
    }
    child_expect(COMMAND(CKPTCTL_PATH, "show", "run"), 0, "replicated");
    child_expect(COMMAND(CKPTCTL_PATH, "show", "run", "--json"), 0, "\"sharded\"");
    child_expect(COMMAND(CKPTCTL_PATH, "ls", "run"), 0, "RANKS");
}

Test(sharing, each_rank_gets_its_own_state_back_modulo_the_ranks_that_saved)
{
    team_open(2, NULL);
    team_commit(1);
    team_expect_latest(1, 2);
    team_open(3, NULL);
    team_expect_latest(1, 2);
    team_open(1, NULL);
    team_expect_latest(1, 2);
}

Test(sharing, any_rank_may_have_no_tensors)
{
    team_open(2, NULL);
    EACH_RANK (holder) {
        team_clear_parts();
        parts_add_rows(&team_parts[holder], "weight", DIMS(3, 3), 0, 1);
        team_commit(holder);
        parts_add_rows(&team_parts[1 - holder], "weight", DIMS(3, 3), 1, 2);
        team_expect_latest(holder, 2);
    }
}

Test(sharing, deferred_shards_and_replicas_commit_and_one_rank_can_abandon_for_all)
{
    team_open(2, NULL);
    EACH_RANK (rank) {
        for (size_t i = 0; i < team_parts[rank].count; i++) {
            team_parts[rank].items[i].flags = CKPTD_DEFERRED;
        }
    }
    team_save(1);
    MUST(ckptd_fence(team[0], &fixture_error));
    MUST(ckptd_abandon(team[1], "it was changed", &fixture_error));
    MUST_FAIL(ckptd_wait(team[1], CKPTD_ALL_SAVES, &fixture_error), CKPTD_ERR_INVALID, "changed");

    team_save_one(1, 2);
    MUST(ckptd_fence(team[1], &fixture_error));
    team_save_one(0, 2);
    MUST_FAIL(ckptd_wait(team[0], 1, &fixture_error), CKPTD_ERR_RANKS, "rank 1");
    team_wait();
    team_expect_latest(2, 2);
    job_expect_steps("run", "2");
}

/* Several shards of a tensor on one rank, and several sets of ranks that each cover a tensor. */
#include <math.h>

#include "common/util/size.h"
#include "tests/integration/ranks/team.h"
#include "tests/support/c/child.h"
#include "tests/support/c/tamper.h"

TEAM_SUITE(shards);

#define MANIFEST "run/000001-step-1/manifest.json"

static ckptd_code save_seeded(uint32_t rank, int64_t step, int64_t seed)
{
    const test_state *own = &team_parts[rank];
    parts_fill(own, seed, rank);
    return ckptd_save(team[rank], step, own->items, own->count, NULL, NULL, &fixture_error);
}

static void expect_whole(const char *name, const uint64_t shape[2], uint32_t rank, int64_t seed)
{
    test_state wanted = {0};
    state_add_shaped(&wanted, name, CKPTD_INT32, 2, shape);
    MUST(team_read(&wanted, rank));
    wanted.items[0].name = "w";
    cr_assert(parts_hold(&wanted, seed, 0), "'%s' on rank %u is not of %d", name, rank, (int)seed);
    state_free(&wanted);
}

static ckptd_reader *open_as(uint32_t rank)
{
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.rank = rank;
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", &options, &reader, &fixture_error));
    return reader;
}

static void open_empty(uint32_t size)
{
    team_open(size, NULL);
    team_clear_parts();
}

Test(shards, a_rank_may_have_several_which_are_one_entry)
{
    for (uint32_t ranks = 1; ranks <= 2; ranks++) {
        open_empty(ranks);
        EACH_RANK (rank) {
            for (uint32_t shard = rank; shard < 6; shard += ranks) {
                parts_add_rows(&team_parts[rank], "w", DIMS(4, 9), shard, 6);
                parts_add_range(&team_parts[rank], "r", DIMS(2, 3), 5 - shard, 1);
            }
        }
        team_commit(1);
        team_expect_latest(1, ranks);
        EACH_RANK (rank) {
            parts_add_alias(&team_parts[rank], "tied", "w");
        }
        team_commit(2);
        expect_whole("tied", DIMS(4, 9), 1, 2);
        ckptd_reader *reader = open_as(1);
        const ckptd_info *info = ckptd_reader_info(reader);
        cr_assert(ckptd_reader_count(reader) == 3 && info->tensor_count == 3);
        cr_assert_eq(info->raw_bytes, (4 * 9 + 2 * 3) * sizeof(int32_t));
        MUST(ckptd_reader_verify(reader, &fixture_error));
        ckptd_reader_close(reader);
    }
    cr_assert(tamper_holds(MANIFEST, "\"features\":[\"several_shards\"]"));
    child_expect(COMMAND(CKPTCTL_PATH, "show", "run"), 0, "in 3 tensors");
    child_expect(COMMAND(CKPTCTL_PATH, "diff", "run/000002-step-2", "run"), 0, "3 the same");
}

Test(shards, several_on_a_rank_may_be_replicas_and_are_linked_when_unchanged)
{
    open_empty(2);
    EACH_RANK (rank) {
        for (uint32_t shard = 0; shard < 4; shard++) {
            parts_replicate(parts_add_rows(&team_parts[rank], "w", DIMS(2, 20000), shard, 4), rank,
                            2, 0);
        }
    }
    for (int64_t step = 1; step <= 3; step++) {
        EACH_RANK (rank) {
            MUST(save_seeded(rank, step, 7));
        }
        team_wait();
    }
    expect_whole("w", DIMS(2, 20000), 1, 7);
    ckptd_reader *reader = open_as(0);
    cr_assert_lt(ckptd_reader_info(reader)->new_bytes, 4 * KIB);
    ckptd_reader_close(reader);
}

Test(shards, those_of_a_sole_rank_must_fit_together_at_the_save)
{
    static const struct {
        uint64_t shape[2];
        uint64_t offset[2];
        uint64_t extent[2];
        const char *words;
    } cases[] = {
        {{4, 4}, {3, 0}, {1, 4}, "'w' leave a gap: they have 12 of its 16"},
        {{4, 4}, {1, 0}, {3, 4}, "'w' overlap"},
        {{4, 4}, {0, 0}, {2, 4}, "'w' overlap"},
        {{8, 2}, {4, 0}, {4, 2}, "'w' is int32[4, 4] in one shard and int32[8, 2] in another"},
    };
    open_empty(1);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        parts_add_rows(&team_parts[0], "w", DIMS(4, 4), 0, 2);
        parts_add_box(&team_parts[0], "w", cases[i].shape, cases[i].offset, cases[i].extent);
        MUST_FAIL(save_seeded(0, 1, 1), CKPTD_ERR_INVALID, cases[i].words);
        team_clear_parts();
    }
    parts_add_rows(&team_parts[0], "w", DIMS(4, 4), 0, 1);
    state_add_shaped(&team_parts[0], "w", CKPTD_INT32, 2, DIMS(4, 4));
    MUST_FAIL(save_seeded(0, 1, 1), CKPTD_ERR_INVALID, "two tensors are called 'w'");
}

/* A layout of eight ranks. Each string has a digit for each rank, or "-" where there is none. */
typedef struct layout {
    uint64_t rows;
    uint32_t shard_count;
    const char *sets;
    const char *shards;
    const char *replicas; /* NULL if none are declared */
} layout;

static void add_shard(const layout *mesh, uint32_t rank)
{
    const uint32_t shard = (uint32_t)(mesh->shards[rank] - '0');
    ckptd_tensor *added =
        parts_add_rows(&team_parts[rank], "w", DIMS(mesh->rows, 50), shard, mesh->shard_count);
    if (mesh->replicas != NULL) {
        parts_replicate(added, (uint32_t)(mesh->replicas[rank] - '0'), 2,
                        10 * (uint64_t)mesh->sets[rank] + shard);
    }
}

static int64_t seed_of(const layout *mesh, uint32_t rank)
{
    return mesh->sets[rank] == '-' ? 0 : mesh->sets[rank] - '0';
}

Test(shards, every_rank_reads_the_set_that_it_was_in)
{
    static const layout meshes[] = {
        {5, 2, "00112233", "01010101", NULL},       {5, 4, "01010101", "00112233", NULL},
        {5, 2, "010122--", "001110--", NULL},       {5, 1, "01234567", "00000000", NULL},
        {1, 2, "00112233", "01010101", NULL},       {1, 4, "00001111", "01230123", NULL},
        {1, 4, "01010101", "00112233", NULL},       {1, 4, "00001111", "32103210", NULL},
        {5, 2, "00001111", "01010101", "00110011"}, {5, 2, "01010101", "00110011", "11110000"},
        {1, 2, "00001111", "01010101", "00110011"},
    };
    open_empty(8);
    for (size_t i = 0; i < COUNT_OF(meshes); i++) {
        const layout *mesh = &meshes[i];
        EACH_RANK (rank) {
            if (mesh->sets[rank] != '-') {
                add_shard(mesh, rank);
            }
            MUST(save_seeded(rank, (int64_t)i + 1, seed_of(mesh, rank)));
        }
        team_wait();
        EACH_RANK (rank) {
            parts_fill(&team_parts[rank], -1, 0);
            MUST(team_read(&team_parts[rank], rank));
            cr_assert(parts_hold(&team_parts[rank], seed_of(mesh, rank), 0), "%zu: %u", i, rank);
            expect_whole("w", DIMS(mesh->rows, 50), rank + 8 * (rank % 2), seed_of(mesh, rank));
        }
        team_clear_parts();
    }
    cr_assert(tamper_holds(MANIFEST, "\"features\":[\"shard_sets\"]"));
}

Test(shards, a_rank_gets_its_own_bytes_even_where_its_shards_count_as_different_sets)
{
    open_empty(3);
    parts_add_rows(&team_parts[0], "w", DIMS(4, 4), 0, 2);
    parts_add_rows(&team_parts[1], "w", DIMS(4, 4), 0, 2);
    parts_add_rows(&team_parts[1], "w", DIMS(4, 4), 1, 2);
    parts_add_rows(&team_parts[2], "w", DIMS(4, 4), 1, 2);
    EACH_RANK (rank) {
        MUST(save_seeded(rank, 1, rank));
    }
    team_wait();
    EACH_RANK (rank) {
        parts_fill(&team_parts[rank], -1, 0);
        MUST(team_read(&team_parts[rank], rank));
        cr_assert(parts_hold(&team_parts[rank], rank, 0), "rank %u", rank);
    }
}

Test(shards, sets_must_be_complete_and_cut_alike)
{
    static const struct {
        uint64_t starts[4];
        uint64_t counts[4];
        const char *words;
    } cases[] = {
        {{0, 8, 0, 0},
         {8, 8, 8, 0},
         "'w' overlap: one is saved 2 times, and that of rank 1 only 1"},
        {{0, 8, 0, 4}, {8, 8, 4, 12}, "'w' overlap"},
        {{0, 8, 0, 0}, {8, 8, 16, 0}, "'w' overlap"},
        {{0, 8, 0, 8}, {8, 7, 8, 7}, "'w' leave a gap: they have 15 of its 16"},
        {{0, 7, 0, 7}, {8, 8, 8, 8}, "'w' overlap, and leave a gap elsewhere"},
    };
    open_empty(4);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        EACH_RANK (rank) {
            parts_add_range(&team_parts[rank], "w", DIMS(4, 4), cases[i].starts[rank],
                            cases[i].counts[rank]);
        }
        team_save((int64_t)i);
        team_expect_failure(CKPTD_ERR_MISMATCH, cases[i].words);
        team_clear_parts();
    }
    parts_add_rows(&team_parts[1], "w", DIMS(4, 4), 0, 1);
    parts_add_rows(&team_parts[1], "w", DIMS(4, 4), 0, 1);
    team_save(9);
    team_expect_failure(CKPTD_ERR_MISMATCH, "rank 1 has the same one twice");
    job_expect_steps("run", "");
}

/* Two sets of two ranks, all of whose values are 0 but for one element on the last rank. */
static void commit_model(int64_t step, float odd_value)
{
    EACH_RANK (rank) {
        ckptd_tensor *own = team_parts[rank].items;
        *(float *)own->data = rank == 3 ? odd_value : 0;
        MUST(ckptd_save(team[rank], step, own, 2, NULL, NULL, &fixture_error));
    }
    team_wait();
}

Test(shards, totals_count_every_set_and_the_tools_one)
{
    open_empty(4);
    EACH_RANK (rank) {
        parts_add_rows(&team_parts[rank], "model/weight", DIMS(4, 4), rank % 2, 2)->dtype =
            CKPTD_FLOAT32;
        parts_add_alias(&team_parts[rank], "model/tied", "model/weight");
    }
    ckptd_export_options options = CKPTD_EXPORT_OPTIONS_INIT;
    options.hooks = fixture_hooks();
    options.key = "model";
    commit_model(1, 0);
    MUST(ckptd_export("run", "same", &options, &fixture_error));
    cr_assert_str_empty(fixture_warnings);
    commit_model(2, NAN);
    MUST(ckptd_export("run", "differing", &options, &fixture_error));
    MUST_HOLD(fixture_warnings, "the ranks saved different values, first of 'model/weight'");
    buffer same = tamper_read("same/model.safetensors");
    buffer differing = tamper_read("differing/model.safetensors");
    cr_assert(same.size == differing.size && memcmp(same.data, differing.data, same.size) == 0);
    buffer_free(&differing);
    buffer_free(&same);

    EACH_RANK (rank) {
        ckptd_reader *reader = open_as(rank);
        const ckptd_info *info = ckptd_reader_info(reader);
        cr_assert(info->raw_bytes == 2 * 64 && info->tensor_count == 2 && info->nan_tensors == 1);
        const ckptd_entry *entry = ckptd_reader_find(reader, "model/tied");
        cr_assert(entry->size_bytes == 64 && entry->has_nan == rank / 2);
        ckptd_reader_close(reader);
    }
    child_expect(COMMAND(CKPTCTL_PATH, "diff", "run/000001-step-1", "run"), 0, "--rank");
    child_expect(COMMAND(CKPTCTL_PATH, "diff", "run/000001-step-1", "run", "--rank", "2"), 1,
                 "1 of 16 differ");
    MUST(job_verify("run"));
    tamper_flip("run/000002-step-2/rank-00003-00000.pack", 1);
    MUST_FAIL(job_verify("run"), CKPTD_ERR_DAMAGED, "rank-00003-00000.pack");
}

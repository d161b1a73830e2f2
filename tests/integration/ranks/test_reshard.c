/* Reading other parts than were saved. */
#include <stdio.h>
#include <unistd.h>

#include "common/codec/chunk.h"
#include "common/tensor/tensor.h"
#include "tests/integration/cuda/trainer.h"
#include "tests/integration/ranks/team.h"
#include "tests/support/c/tamper.h"

TEAM_SUITE(reshard);

enum { TENSORS = 150, READS = 12, MAX_DIMS = 4 };

/* Deals a tensor out to the team: each rank in turn cuts a slab off what is left. */
static void deal(ckptd_tensor like, uint64_t *seed)
{
    like.part = like.ndim == 0 || parts_random(seed, 3) == 0 ? CKPTD_RANGE : CKPTD_BOX;
    part_numbers left = {{0}, {tensor_elements(like.shape, like.ndim)}};
    if (like.part == CKPTD_BOX) {
        memcpy(left.extent, like.shape, like.ndim * sizeof *like.shape);
    }
    const uint64_t turn = parts_random(seed, team_size);
    EACH_RANK (rank) {
        part_numbers slab = left;
        const uint64_t dim = parts_random(seed, tensor_part_dims(&like));
        if (rank + 1 < team_size) {
            slab.extent[dim] = parts_random(seed, left.extent[dim] + 1);
        }
        left.offset[dim] += slab.extent[dim];
        left.extent[dim] -= slab.extent[dim];
        like.part_offset = slab.offset;
        like.part_extent = slab.extent;
        parts_add(&team_parts[(rank + turn) % team_size], &like);
    }
}

static void read_at_random(int64_t step, unsigned rounds, uint64_t *seed)
{
    for (unsigned round = 0; round < rounds; round++) {
        test_state wanted = {0};
        for (size_t i = 0; i < team_parts[0].count; i++) {
            ckptd_tensor like = team_parts[0].items[i];
            part_numbers numbers;
            parts_choose(&like, &numbers, seed);
            parts_add(&wanted, &like);
        }
        MUST(team_read(&wanted, round));
        cr_assert(parts_hold(&wanted, step, 0), "round %u", round);
        state_free(&wanted);
    }
}

Test(reshard, random_shards_give_random_parts)
{
    static const ckptd_dtype dtypes[] = {CKPTD_UINT8, CKPTD_INT16, CKPTD_INT64, CKPTD_COMPLEX128};
    uint64_t seed = 2;
    team_open(4, NULL);
    team_clear_parts();
    for (unsigned i = 0; i < TENSORS; i++) {
        char name[16];
        snprintf(name, sizeof name, "t%u", i);
        uint64_t shape[MAX_DIMS];
        for (size_t dim = 0; dim < MAX_DIMS; dim++) {
            shape[dim] = parts_random(&seed, 9) + (i % 8 != 0);
        }
        deal((ckptd_tensor){.name = name,
                            .dtype = dtypes[parts_random(&seed, COUNT_OF(dtypes))],
                            .ndim = i % (MAX_DIMS + 1),
                            .shape = shape},
             &seed);
    }
    team_commit(1);
    team_expect_latest(1, 4);
    read_at_random(1, READS, &seed);
    MUST(job_verify("run"));
}

Test(reshard, parts_of_several_chunks_give_random_parts)
{
    uint64_t seed = 3;
    team_open(2, NULL);
    team_clear_parts();
    EACH_RANK (rank) {
        /* A chunk ends in the middle of a row. */
        parts_add(&team_parts[rank],
                  &(ckptd_tensor){.name = "columns",
                                  .dtype = CKPTD_COMPLEX128,
                                  .ndim = 3,
                                  .shape = DIMS(31, 101, 301),
                                  .part = CKPTD_BOX,
                                  .part_offset = DIMS(0, 0, rank * 200),
                                  .part_extent = DIMS(31, 101, 200 - rank * 99)});
    }
    team_commit(1);
    read_at_random(1, 8, &seed);
}

static void take_rows(void)
{
    team_clear_parts();
    EACH_RANK (rank) {
        parts_add_rows(&team_parts[rank], "six", DIMS(6, 5), rank, team_size);
        parts_add_rows(&team_parts[rank], "one", DIMS(1, 5), rank, team_size);
        state_add(&team_parts[rank], "own", CKPTD_INT64, 3);
    }
}

Test(reshard, uneven_and_empty_shards_and_a_mesh_load_on_four_three_and_one)
{
    team_open(4, NULL);
    take_rows();
    EACH_RANK (rank) {
        parts_add_box(&team_parts[rank], "mesh", DIMS(5, 7), DIMS(rank / 2 * 3, rank % 2 * 4),
                      DIMS(3 - rank / 2, 4 - rank % 2));
    }
    team_commit(1);
    team_expect_latest(1, 4);
    for (uint32_t size = 4; size > 0; size -= size == 3 ? 2 : 1) {
        team_open(size, NULL);
        take_rows();
        EACH_RANK (rank) {
            parts_add_rows(&team_parts[rank], "mesh", DIMS(5, 7), rank, size);
        }
        team_expect_latest(1, 4);
    }
}

Test(reshard, a_rank_reads_only_the_chunks_that_it_needs)
{
    enum { ROW = CHUNK_BYTES / sizeof(int32_t) / 2 };
    ckptd_options options = job_options();
    options.codec = CKPTD_CODEC_NONE;
    team_open(2, &options);
    team_clear_parts();
    parts_add_box(&team_parts[0], "weight", DIMS(6, ROW), DIMS(0, 0), DIMS(5, ROW));
    parts_add_box(&team_parts[1], "weight", DIMS(6, ROW), DIMS(5, 0), DIMS(1, ROW));
    team_commit(1);
    /* All but rows 2 and 3 is lost. */
    tamper_flip("run/000001-step-1/rank-00000-00000.pack", CHUNK_BYTES / 2);
    tamper_flip("run/000001-step-1/rank-00000-00000.pack", 2 * CHUNK_BYTES + CHUNK_BYTES / 4);
    tamper_flip("run/000001-step-1/rank-00001-00000.pack", CHUNK_BYTES / 4);
    for (uint64_t row = 0; row < 6; row++) {
        test_state wanted = {0};
        parts_add_box(&wanted, "weight", DIMS(6, ROW), DIMS(row, 5), DIMS(1 + (row == 2), 9));
        if (row == 2 || row == 3) {
            MUST(team_read(&wanted, 0));
            cr_assert(parts_hold(&wanted, 1, 0));
        } else {
            MUST_FAIL(team_read(&wanted, 0), CKPTD_ERR_DAMAGED, "weight");
        }
        state_free(&wanted);
    }
}

Test(reshard, scattered_targets_share_memory_only_if_they_are_tied)
{
    team_open(2, NULL);
    EACH_RANK (rank) {
        parts_add_alias(&team_parts[rank], "tied", "weight");
        parts_add_rows(&team_parts[rank], "other", DIMS(7, 300), rank, 2);
    }
    team_commit(1);
    test_state wanted = {0};
    ckptd_tensor pair[2];
    pair[0] = pair[1] = *parts_add_box(&wanted, "weight", DIMS(7, 300), DIMS(0, 9), DIMS(7, 20));
    pair[1].name = "tied";
    MUST(team_read(&(test_state){.items = pair, .count = 2}, 0));
    cr_assert(parts_hold(&wanted, 1, 0));
    pair[1].name = "other";
    MUST_FAIL(team_read(&(test_state){.items = pair, .count = 2}, 0), CKPTD_ERR_MISMATCH,
              "share memory");
    state_free(&wanted);
}

Test(reshard, columns_of_saved_rows_reach_a_device)
{
    trainer_init();
    team_open(2, NULL);
    team_commit(1);
    test_state wanted = {0};
    ckptd_tensor target = *parts_add_box(&wanted, "weight", DIMS(7, 300), DIMS(1, 9), DIMS(5, 20));
    target.memory = CKPTD_CUDA;
    target.device = 1;
    target.data = trainer_tensor("weight", 1, NULL, target.size_bytes).data;
    MUST(team_read(&(test_state){.items = &target, .count = 1}, 0));
    cuda_sim_read(wanted.items[0].data, target.data, target.size_bytes);
    cr_assert(parts_hold(&wanted, 1, 0));
    state_free(&wanted);
}

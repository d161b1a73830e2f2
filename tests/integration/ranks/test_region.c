/* Where two parts meet, against the answer of going through their elements one by one. */
#include <criterion/criterion.h>

#include "common/tensor/region.h"
#include "common/tensor/tensor.h"
#include "tests/integration/ranks/parts.h"

enum { ROUNDS = 30000, MAX_DIMS = 4, MAX_SIDE = 5, MAX_ELEMENTS = 625, ABSENT = -1 };

static uint64_t count_elements(const ckptd_tensor *tensor)
{
    return tensor->part == CKPTD_WHOLE
               ? tensor_elements(tensor->shape, tensor->ndim)
               : tensor_elements(tensor->part_extent, tensor_part_dims(tensor));
}

/* Whether the walk over [from, to) gives each common element once, in runs as long as can be. */
static bool walks_right(const ckptd_tensor *stored, const ckptd_tensor *wanted, uint64_t from,
                        uint64_t to, uint64_t *common)
{
    int64_t wanted_at[MAX_ELEMENTS];
    memset(wanted_at, ABSENT, sizeof wanted_at);
    for (uint64_t at = 0; at < count_elements(wanted); at++) {
        wanted_at[parts_locate(wanted, at)] = (int64_t)at;
    }
    const region regions[] = {region_of(stored), region_of(wanted)};
    overlap walk = {&regions[0], &regions[1], from, to};
    overlap_run run = {0};
    for (uint64_t at = from; at < to; at++) {
        const int64_t target = wanted_at[parts_locate(stored, at)];
        if (target == ABSENT) {
            continue;
        }
        if ((run.count == 0 && !overlap_next(&walk, &run)) || run.count == 0 ||
            run.stored_at != at || run.wanted_at != (uint64_t)target) {
            return false;
        }
        run = (overlap_run){at + 1, run.wanted_at + 1, run.count - 1};
        if (run.count == 0 && at + 1 < to &&
            wanted_at[parts_locate(stored, at + 1)] == target + 1) {
            return false;
        }
        ++*common;
    }
    return run.count == 0 && !overlap_next(&walk, &run);
}

Test(region, random_parts_meet_where_their_elements_do)
{
    uint64_t seed = 1;
    uint64_t common = 0;
    for (unsigned round = 0; round < ROUNDS; round++) {
        uint64_t shape[MAX_DIMS];
        ckptd_tensor stored = {.ndim = (uint32_t)parts_random(&seed, MAX_DIMS + 1), .shape = shape};
        for (uint32_t dim = 0; dim < stored.ndim; dim++) {
            shape[dim] = parts_random(&seed, MAX_SIDE) + (round % 16 != 0);
        }
        ckptd_tensor wanted = stored;
        part_numbers numbers[2];
        parts_choose(&stored, &numbers[0], &seed);
        parts_choose(&wanted, &numbers[1], &seed);
        const uint64_t all = count_elements(&stored);
        const uint64_t from = parts_random(&seed, all + 1);
        const uint64_t to = from + parts_random(&seed, all - from + 1);
        if (!walks_right(&stored, &wanted, 0, all, &common) ||
            !walks_right(&stored, &wanted, from, to, &common)) {
            cr_assert_fail("round %u", round);
        }
    }
    cr_assert_gt(common, ROUNDS);
}

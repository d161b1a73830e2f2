/* Checks that the ranks' parts make one checkpoint: the shards of each tensor cover it exactly, and
 * the replicas of each have one layout and one writer. It sees each line once, in order of rank,
 * and keeps a few numbers per tensor, however many ranks there are.
 *
 * Several sets of ranks may each cover a tensor with the same shards. The k-th time that a shard
 * occurs, it belongs to set k, and a group of replicas counts as one occurrence. Telling sets apart
 * takes memory for each shard, so it is done only in a second pass, if the first one overflows. */
#ifndef CKPTD_FORMAT_COVERAGE_H
#define CKPTD_FORMAT_COVERAGE_H

#include "common/codec/hash.h"
#include "common/format/index_entry.h"
#include "common/tensor/tiling.h"

#define COVERAGE_NONE SIZE_MAX

typedef enum coverage_subject {
    COVERAGE_OF_TENSOR,   /* a sharded one */
    COVERAGE_OF_SHARD,    /* one box or range of that, in all sets */
    COVERAGE_OF_REPLICAS, /* one group's, of a tensor or shard */
    COVERAGE_OF_ALIAS
} coverage_subject;

/* What the ranks say of one thing. */
typedef struct coverage_record {
    hash128 key;
    const char *name;
    coverage_subject subject;
    uint32_t first_rank;
    uint32_t last_rank;
    hash128 layout; /* of what all must agree on; for an alias, the key of its first target */
    size_t user;    /* the caller's; 0 at first */
    union {
        struct {
            tiling first_set;
            uint32_t sets;
            uint32_t set_distance; /* in ranks, from the first set to the second */
            size_t viewers_shard;  /* a record's position plus one, or 0 */
        } tensor;
        struct {
            size_t tensor; /* its record's position */
            uint32_t occurrences;
            uint32_t viewers_set; /* plus one, or 0 */
            bool is_empty;
        } shard;
        struct {
            uint32_t writers;
            uint32_t set;
        } replicas;
        hash128 other_target; /* an alias's, if the ranks differ */
    };
} coverage_record;

/* Zeroed but for the first two fields, it is empty. */
typedef struct coverage {
    bool allows_sets;
    uint32_t viewer; /* the rank for which coverage_choose_set chooses */
    bool needs_sets; /* coverage_add has failed, and might not if sets were allowed */
    ARRAY(coverage_record) records;
    uint32_t *buckets; /* a record's position plus one, or 0 */
    size_t bucket_count;
    arena names;
} coverage;

/* Where a line belongs. The first two are positions of records, or COVERAGE_NONE. */
typedef struct coverage_place {
    size_t shared; /* that of its sharded tensor, else of its replicas; none for a rank's own */
    size_t shard;  /* only where sets are allowed */
    uint32_t set;
    bool is_further; /* its rank has listed a shard of the same tensor before */
} coverage_place;

/* These two fail with CKPTD_ERR_MISMATCH, naming the tensor. */
ckptd_code coverage_add(coverage *all, uint32_t rank, const ckptd_tensor *tensor,
                        coverage_place *place, ckptd_error *error);
ckptd_code coverage_finish(const coverage *all, ckptd_error *error);

/* After coverage_finish: the set from which the viewer reads a shard. */
uint32_t coverage_choose_set(const coverage *all, size_t shard);

void coverage_free(coverage *all);

/* The whole check, for a store in which every rank's index is there. */
ckptd_code coverage_check(store save, uint32_t ranks, bool *has_sets, ckptd_error *error);

#endif

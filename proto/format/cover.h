/* Checks that the ranks' parts make one checkpoint: the shards of each tensor cover it exactly, and
 * the replicas of each have one layout and one writer. It sees each line once, and keeps a few
 * numbers per tensor, however many ranks there are. */
#ifndef CKPTD_FORMAT_COVER_H
#define CKPTD_FORMAT_COVER_H

#include "proto/base/folder.h"
#include "proto/codec/hash.h"
#include "proto/format/line.h"

typedef enum tally_subject { TALLY_SHARDS, TALLY_REPLICAS, TALLY_ALIASES } tally_subject;

/* What the ranks say of one sharded tensor, of one group's replicas of a tensor or shard, or of one
 * alias. For an alias, `layout` is the key of its first target, and `other_target` that of any
 * other. */
typedef struct tally {
    hash128 key;
    const char *name;
    tally_subject of;
    uint32_t first_rank;
    hash128 layout; /* of what all must agree on */
    hash128 other_target;
    uint32_t writers;
    ckptd_part kind; /* of the shards that are not empty */
    uint64_t elements;
    uint64_t missing_elements;
    uint64_t missing_weight;
    size_t user; /* the caller's; 0 at first */
} tally;

/* Zeroed, it is empty. */
typedef struct cover {
    ARRAY(tally) tallies;
    uint32_t *cells; /* a tally's position plus one, or 0 */
    size_t cell_count;
    arena names;
} cover;

/* These fail with CKPTD_ERR_MISMATCH, naming the tensor. */

/* *shared is the position of the tally whose parts make up this tensor: that of its shards, else
 * of its replicas, else SIZE_MAX for a tensor of the rank's own. */
ckptd_code cover_add(cover *all, uint32_t rank, const tensor_line *line, size_t *shared,
                     ckptd_error *error);
ckptd_code cover_finish(const cover *all, ckptd_error *error);

void cover_free(cover *all);

/* All of that for a folder in which every rank's index is there. */
ckptd_code cover_check(const folder *save, uint32_t ranks, ckptd_error *error);

#endif

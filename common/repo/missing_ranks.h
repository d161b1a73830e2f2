/* Telling, before the timeout, that a rank's part of a save will never come. */
#ifndef CKPTD_REPO_MISSING_RANKS_H
#define CKPTD_REPO_MISSING_RANKS_H

#include "common/format/meta.h"
#include "common/repo/rank_set.h"

/* Fails, with the reason, if a rank that `written` lacks has left, or waits at a later save. */
ckptd_code missing_ranks_check(const folder *epoch, const save_meta *meta, const rank_set *written,
                               ckptd_error *error);

/* Says that this rank will write no more parts, and the highest step that it wrote, or -1. */
void missing_ranks_declare(const folder *epoch, uint32_t rank, int64_t highest_step);
void missing_ranks_retract(const folder *epoch, uint32_t rank);

#endif

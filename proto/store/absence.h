/* Telling, before the timeout, that a rank's part of a save will never come. */
#ifndef CKPTD_STORE_ABSENCE_H
#define CKPTD_STORE_ABSENCE_H

#include "proto/format/meta.h"
#include "proto/store/roll.h"

/* Fails, with the reason, if a rank that `called` lacks has left, or waits at a later save. */
ckptd_code absence_check(const folder *epoch, const save_meta *meta, const roll *called,
                         ckptd_error *error);

/* Says that this rank will write no more parts, and the highest step that it wrote, or -1. */
void absence_declare(const folder *epoch, uint32_t rank, int64_t highest_step);
void absence_retract(const folder *epoch, uint32_t rank);

#endif

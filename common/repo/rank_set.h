/* Which ranks have written their part of a save. */
#ifndef CKPTD_REPO_RANK_SET_H
#define CKPTD_REPO_RANK_SET_H

#include "common/fs/file.h"

typedef struct rank_set {
    uint32_t ranks;
    uint32_t missing;
    bool *present;
} rank_set;

/* Whatever the result, rank_set_free must follow. */
ckptd_code rank_set_read(const folder *epoch, const char *save_name, uint32_t ranks,
                         rank_set *written, ckptd_error *error);
void rank_set_free(rank_set *written);

/* Rank 0's index of a capture is written last of all. Until then, this stands for its part. */
ckptd_code rank_set_mark_rank_0(const folder *capture, ckptd_error *error);

typedef struct rank_set_text {
    char text[160];
} rank_set_text;

/* "rank 3", or "ranks 1, 4-7" and so on, of those that are present or those that are not. */
rank_set_text rank_set_describe(const rank_set *written, bool present);

/* A number that changes as files in a save's folder grow, appear or go; 0 if it is not there. */
uint64_t rank_set_fingerprint(const folder *epoch, const char *save_name);

#endif

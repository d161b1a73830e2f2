/* Which ranks have written their part of a save. */
#ifndef CKPTD_STORE_ROLL_H
#define CKPTD_STORE_ROLL_H

#include "proto/base/folder.h"

typedef struct roll {
    uint32_t ranks;
    uint32_t missing;
    bool *present;
} roll;

/* Whatever the result, roll_free must follow. */
ckptd_code roll_call(const folder *epoch, const char *save_name, uint32_t ranks, roll *called,
                     ckptd_error *error);
void roll_free(roll *called);

typedef struct roll_text {
    char text[160];
} roll_text;

/* "rank 3", or "ranks 1, 4-7" and so on, of those that are present or those that are not. */
roll_text roll_describe(const roll *called, bool present);

/* A number that changes as files in a save's folder grow, appear or go; 0 if it is not there. */
uint64_t roll_fingerprint(const folder *epoch, const char *save_name);

#endif

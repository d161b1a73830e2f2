/* The names of everything in a run directory. Files never name other files by path: each name is
 * made here from numbers, so no checkpoint can lead a reader out of its folder. */
#ifndef CKPTD_FORMAT_NAMES_H
#define CKPTD_FORMAT_NAMES_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#define NAME_MANIFEST "manifest.json"
#define NAME_PENDING ".pending"
#define NAME_RUN_ID ".run"
#define NAME_DAMAGE ".damage"
#define NAME_RUN_LOCK ".lock"
#define NAME_EPOCH_LOCK "live"
#define NAME_PRUNED "pruned" /* in NAME_PENDING: the trash of ckptd_prune */
#define NAME_DISCARDED "discarded"
#define NAME_JOB "job" /* in an epoch of several ranks: what the others must match */
#define NAME_FENCED_SUFFIX ".fenced"
#define NAME_STEP_INFIX "-step-"

typedef struct short_name {
    char text[80];
} short_name;

/* Room for the name of anything in a directory. */
typedef struct entry_name {
    char text[NAME_MAX + 1];
} entry_name;

entry_name name_entry(const char *name);

/* A checkpoint's default name: "000042-step-1000" */
short_name name_checkpoint(uint64_t commit, int64_t step);
/* Accepts exactly what name_checkpoint writes. */
bool name_parse_checkpoint(const char *name, uint64_t *commit, int64_t *step);

/* "rank-00000.jsonl" */
short_name name_index(uint32_t rank);
/* "rank-00000-00003.pack" */
short_name name_pack(uint32_t rank, uint32_t pack);

/* An epoch's folder in NAME_PENDING, or a save's in its epoch's: "7" */
short_name name_number(uint64_t number);
/* An epoch's folder from the run: ".pending/7" or ".pending/7.fenced" */
short_name name_epoch_path(uint64_t epoch, bool fenced);
/* Accepts exactly name_number(*number) followed by `suffix`. */
bool name_parse_number(const char *name, const char *suffix, uint64_t *number);

typedef struct inner_path {
    char text[640];
} inner_path;

/* "<parent>/<name>" */
inner_path name_in(const char *parent, const char *name);

/* A save of several ranks in its epoch, the repeat-th of that step: "step-1000-0" */
short_name name_rendezvous(int64_t step, uint64_t repeat);
bool name_parse_rendezvous(const char *name, int64_t *step, uint64_t *repeat);

bool name_parse_index(const char *name, uint32_t *rank);

#endif

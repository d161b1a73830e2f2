/* What a trainer says about one save. The same JSON object travels in the save message, heads each
 * index, and stands in the manifest. */
#ifndef CKPTD_FORMAT_META_H
#define CKPTD_FORMAT_META_H

#include "common/format/names.h"
#include "common/util/json.h"
#include "common/util/token.h"

typedef struct retention_policy {
    uint64_t keep_last; /* as in ckptd_options */
    uint64_t keep_every;
    uint64_t keep_best;
    const char *best_metric;
    bool best_is_max;
    /* The commits from the first up to the second, which the job's restore found damaged. Their
     * numbers are used again if they are deleted, so the next two say when that restore was: in
     * which epoch, and after which of its saves. The epoch is that of the save, and is not stored.
     */
    uint64_t damaged_from;
    uint64_t damaged_to;
    uint64_t damaged_epoch;
    uint64_t damaged_sequence;
} retention_policy;

typedef struct save_meta {
    uint64_t epoch;
    uint64_t sequence;
    token writer; /* tells epochs apart if their numbers are ever reused */
    uint64_t lineage;
    int64_t step;
    uint64_t time_ms;
    uint32_t ranks;
    /* How often the job has saved this step before. Ranks meet by step and repeat rather than by
     * sequence, so that a save which one rank missed does not put all later ones out of step. */
    uint64_t repeat;
    retention_policy retention;
    const ckptd_metric *metrics;
    size_t metric_count;
    const char *const *labels;
    size_t label_count;
    const char *name; /* these three are as in ckptd_save_options */
    const char *second_name;
    bool joins_folder;
    /* It is made of stock files and others, which rank 0's index lists for all ranks. */
    bool is_capture;
    uint64_t signature; /* of a capture, as in signature.h, below 10^15 */
} save_meta;

static inline bool meta_policy_prunes(const retention_policy *policy)
{
    return policy->keep_last > 0 || policy->keep_every > 0 || policy->keep_best > 0;
}

/* Whether the job's restore found that checkpoint damaged. It then counts as broken. */
bool meta_was_passed_over(const retention_policy *policy, const save_meta *meta, uint64_t commit);

/* Whether the save gave its checkpoint that name, second name or label. */
bool meta_has_name(const save_meta *meta, const char *name);

/* NULL if there is none of that name. */
const ckptd_metric *meta_find_metric(const ckptd_metric *metrics, size_t count, const char *name);

ckptd_code meta_check_policy(const retention_policy *policy, ckptd_error *error);
ckptd_code meta_check_label(const char *name, ckptd_error *error);

/* A name that is one plain, visible level of a path. `kind` says whose, for the error. */
ckptd_code meta_check_file_name(const char *name, const char *kind, ckptd_error *error);

/* That an array of `kinds` is there, and within its limit. */
ckptd_code meta_check_count(const void *items, size_t count, size_t limit, const char *kinds,
                            ckptd_error *error);

/* As the field "retention" of `parent`. The caller checks what was read. */
void meta_write_policy(const retention_policy *policy, json_out *out, cJSON *parent);
ckptd_code meta_read_policy(json_in *in, const cJSON *parent, arena *memory,
                            retention_policy *policy);

/* The save's folder in its epoch. */
short_name meta_folder_name(const save_meta *meta);

/* Whether two ranks' descriptions, or a message and a manifest, are of one save. */
bool meta_is_same_save(const save_meta *a, const save_meta *b);

/* Checks the fields that come from a user. */
ckptd_code meta_check(const save_meta *meta, ckptd_error *error);

/* Adds `meta` to `parent` as "save". */
void meta_write(const save_meta *meta, json_out *out, cJSON *parent);

/* Reads and checks the "save" of `parent`. What `meta` points to lives in `memory`. */
ckptd_code meta_read(const cJSON *parent, ckptd_code bad_code, arena *memory, save_meta *meta,
                     ckptd_error *error);

#endif

/* What a trainer says about one save. The same JSON object travels in the save message, heads each
 * index, and stands in the manifest. */
#ifndef CKPTD_FORMAT_META_H
#define CKPTD_FORMAT_META_H

#include "proto/base/json.h"
#include "proto/base/token.h"

#define META_MAX_RANKS 100000

typedef struct retention_policy {
    uint64_t keep_last; /* 0 keeps all */
    /* The commits from the first up to the second, which the job's restore found damaged. */
    uint64_t damaged_from;
    uint64_t damaged_to;
} retention_policy;

typedef struct save_meta {
    uint64_t epoch;
    uint64_t sequence;
    token writer; /* tells epochs apart if their numbers are ever reused */
    uint64_t lineage;
    int64_t step;
    uint64_t time_ms;
    uint32_t ranks;
    retention_policy retention;
    const ckptd_metric *metrics;
    size_t metric_count;
} save_meta;

/* Checks the fields that come from a user. */
ckptd_code meta_check(const save_meta *meta, ckptd_error *error);

/* Adds `meta` to `parent` as "save". */
void meta_write(const save_meta *meta, json_out *out, cJSON *parent);

/* Reads and checks the "save" of `parent`. What `meta` points to lives in `memory`. */
ckptd_code meta_read(const cJSON *parent, ckptd_code bad_code, arena *memory, save_meta *meta,
                     ckptd_error *error);

#endif

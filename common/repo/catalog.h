/* The checkpoints in a run directory. */
#ifndef CKPTD_REPO_CATALOG_H
#define CKPTD_REPO_CATALOG_H

#include "common/format/manifest.h"
#include "common/format/names.h"

typedef struct catalog_item {
    uint64_t commit;
    int64_t step;
    bool is_link; /* to a checkpoint that was moved elsewhere: it is read, and never pruned */
} catalog_item;

typedef struct catalog {
    catalog_item *items; /* in commit order, oldest first */
    size_t count;
    size_t capacity;
    uint64_t next_commit; /* above every name's, also a foreign file's */
} catalog;

/* It reads names only. On failure there is nothing to free. */
ckptd_code catalog_list(const folder *run, catalog *list, ckptd_error *error);
void catalog_free(catalog *list);

short_name catalog_name(catalog_item item);

/* Opens an item's folder and reads its manifest. On success the caller closes and frees them;
 * `opened` may be NULL. One that has been removed meanwhile is CKPTD_ERR_NOT_FOUND. */
ckptd_code catalog_open(const folder *run, catalog_item item, folder *opened, manifest *parsed,
                        ckptd_error *error);

/* Call it when a read of `opened` failed. If that is because the checkpoint was removed, what
 * looked like damage becomes CKPTD_ERR_NOT_FOUND. */
ckptd_code catalog_explain(const folder *run, catalog_item item, const folder *opened,
                           ckptd_error *error);

/* Whether a failure to open a checkpoint says nothing about it, so that it must not be skipped. Any
 * other is for good: the checkpoint is damaged, of a newer format, removed or another user's. */
bool catalog_failure_may_pass(ckptd_code code);

/* What a writer needs to know of the newest checkpoint whose manifest can be read. */
typedef struct catalog_head {
    uint64_t next_commit;
    bool found;
    catalog_item item;
    uint64_t epoch;
    uint64_t sequence;
    token writer;
    uint64_t lineage;
    index_totals totals;
} catalog_head;

ckptd_code catalog_find_head(const folder *run, catalog_head *head, ckptd_error *error);

#endif

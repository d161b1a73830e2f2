/* The checkpoints in a run directory, in order. A catalog remembers the manifests that it has read,
 * so that bringing it up to date costs one listing, however many checkpoints are kept. */
#ifndef CKPTD_REPO_CATALOG_H
#define CKPTD_REPO_CATALOG_H

#include "common/repo/catalog_item.h"
#include "common/repo/label.h"
#include "common/repo/run_id.h"

/* Zeroed, it is empty. Pointers to its items last until it is next refreshed or added to. */
typedef struct catalog {
    catalog_item **items; /* owned; in commit order, oldest first */
    size_t count;
    size_t capacity;
    catalog_items by_name;
    label_list links;
    ARRAY(const char *) plain_folders; /* the children that are no checkpoints */
    arena names;                       /* of those */

    bool is_listed; /* false before the first refresh, and after one that failed */
    run_id id;      /* it is remembered if its file is lost */
    bool id_is_stored;
    ckptd_membership resumable; /* of those that "the latest" is chosen from */
    uint64_t next_commit;       /* above every checkpoint's, and every default name's */
    uint64_t highest_epoch;     /* in any manifest */
    uint64_t retention_rounds;
} catalog;

/* Lists the run again, and reads what is new. Whatever the result, catalog_free must follow. */
ckptd_code catalog_refresh(const folder *run, catalog *list, ckptd_error *error);

/* The same, but only if it has no listing yet. */
ckptd_code catalog_ensure(const folder *run, catalog *list, ckptd_error *error);

/* Takes in a checkpoint that the caller has just committed. If that fails, it is not listed. */
void catalog_add(const folder *run, catalog *list, const char *name);

/* Has the next refresh read that child again, since the name may stand for another folder by then.
 * Inode numbers show that on most filesystems, but not on all. `name` may be NULL. */
void catalog_forget(catalog *list, const char *name);

void catalog_free(catalog *list);

/* NULL if no checkpoint has that name. */
catalog_item *catalog_find(const catalog *list, const char *name);

/* The folder that stands for that save, or NULL. */
catalog_item *catalog_find_save(const catalog *list, const save_meta *meta);

/* Whether the lineage of `item` has a member that is its rival; see membership.h. */
bool catalog_has_rival(const catalog *list, const catalog_item *item);

/* The newest member whose manifest can be read, or NULL. It fails if a newer one may be readable
 * another time. */
ckptd_code catalog_find_head(const catalog *list, catalog_item **head, ckptd_error *error);

#endif

/* One checkpoint in a run's directory: its folder's name, and what its manifest says. */
#ifndef CKPTD_REPO_CATALOG_ITEM_H
#define CKPTD_REPO_CATALOG_ITEM_H

#include "common/format/manifest.h"

/* Which name its folder bears. Of two folders of one save, the later kind stands for both. */
typedef enum item_naming {
    NAMING_OTHER,
    NAMING_LABEL, /* one that its save set: a link was copied as a folder */
    NAMING_SECOND,
    NAMING_DEFAULT,
    NAMING_GIVEN
} item_naming;

typedef struct catalog_item {
    /* From the disk. */
    uint64_t inode;
    bool is_link;      /* to a folder elsewhere: it is read, and never pruned */
    bool is_file;      /* a lone file, which only a reader lists */
    ckptd_code status; /* of reading the manifest */
    char *problem;     /* owned; the message, unless status is CKPTD_OK */
    bool is_closed;    /* not even its folder could be opened */
    manifest root;     /* without a manifest, at most the meta that heads its index */
    item_naming naming;
    uint64_t stored_commit; /* in its manifest or its name; 0 if neither has one */
    int64_t step;

    /* From membership_assign. */
    uint64_t commit;
    ckptd_membership membership;
    const struct catalog_item *duplicate_of; /* the folder that stands for the same save */

    /* The catalog's and retention's notes. */
    bool is_stale;
    bool is_listed;
    uint64_t whole_at; /* the round of retention that last found it whole, or 0 */
    bool is_damaged;   /* by the run's records, as of the last damage_review */

    char name[];
} catalog_item;

typedef ARRAY(catalog_item *) catalog_items;

/* Whether `root.meta` says which save it is. */
static inline bool catalog_item_has_meta(const catalog_item *item)
{
    return item->root.meta.ranks > 0;
}

static inline bool catalog_item_is_sound_member(const catalog_item *item)
{
    return item->status == CKPTD_OK && item->membership == CKPTD_MEMBER;
}

static inline short_name catalog_item_default_name(const catalog_item *item)
{
    return name_checkpoint(item->commit, item->step);
}

/* *item is NULL if the child is no checkpoint. One that cannot be read is an item with a status. It
 * fails for lack of memory, and with CKPTD_ERR_NOT_FOUND if the child has gone meanwhile. */
ckptd_code catalog_item_read(const folder *run, const folder_item *child, catalog_item **item,
                             ckptd_error *error);

/* The same for a checkpoint's folder that was opened by itself. `name` is the folder's. */
ckptd_code catalog_item_read_alone(const folder *checkpoint, const char *name, catalog_item **item,
                                   ckptd_error *error);

/* For a lone file, whose `root` the caller reads. NULL if memory ran out. */
catalog_item *catalog_item_create_file(const char *name);

/* Keeps a failure to read it as its status. That fails only for lack of memory. */
ckptd_code catalog_item_note_problem(catalog_item *item, ckptd_error *error);

void catalog_item_free(catalog_item *item);

/* Opens its folder, and makes sure that this still holds the same save. If it has been removed or
 * replaced, the result is CKPTD_ERR_NOT_FOUND and the item is stale. On failure `opened` is closed.
 */
ckptd_code catalog_item_open(const folder *run, catalog_item *item, folder *opened,
                             ckptd_error *error);

/* Whether the open folder has gone, or is no longer what the item was read from. On FUSE an open
 * folder stands for its path, whatever another node puts there, and inode numbers do not tell. */
bool catalog_item_was_replaced(const catalog_item *item, const folder *opened);

/* Call it when a read of `opened` failed. If that is because the checkpoint was removed, what
 * looked like damage becomes CKPTD_ERR_NOT_FOUND. */
ckptd_code catalog_item_explain(const folder *run, catalog_item *item, const folder *opened,
                                ckptd_error *error);

/* Whether a failure to open a checkpoint says nothing about it, so that it must not be skipped. Any
 * other is for good: the checkpoint is damaged, of a newer format, removed or another user's. */
bool catalog_failure_may_pass(ckptd_code code);

#endif

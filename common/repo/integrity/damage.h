/* The damage that has been found in a run's checkpoints, recorded in the run for all who come
 * later. Anyone may record, with no lock and no daemon. It is best effort: on a disk that is
 * read-only or full nothing is recorded, and that is no failure. */
#ifndef CKPTD_REPO_INTEGRITY_DAMAGE_H
#define CKPTD_REPO_INTEGRITY_DAMAGE_H

#include "common/repo/catalog.h"

/* It differs for another file, and once a file has been written to. Zeroed for a missing one. */
typedef struct file_stamp {
    uint64_t inode;
    uint64_t size_bytes;
    uint64_t changed_ns;
} file_stamp;

typedef struct damaged_file {
    catalog_item *item;
    entry_name name; /* in that checkpoint */
    file_stamp stamp;
} damaged_file;

typedef ARRAY(damaged_file) damaged_files;

/* Gives the records that still stand, and sets is_damaged in each item of the catalog, which must
 * be listed. It writes nothing, and a run without damage costs one look. Whatever the result, the
 * caller frees found->items. */
ckptd_code damage_review(const folder *run, catalog *list, damaged_files *found,
                         ckptd_error *error);

/* Only sets is_damaged. */
ckptd_code damage_mark(const folder *run, catalog *list, ckptd_error *error);

/* How many checkpoints have records that stand. It lists the run if there is any record. With
 * `tidies`, it rewrites and deletes the records that are out of date. */
ckptd_code damage_count(const folder *run, catalog *list, bool tidies, size_t *count,
                        ckptd_error *error);

bool damage_hits_inode(const damaged_files *found, uint64_t inode);

/* Records a file that has just been read and found wrong, for each checkpoint that shares it. */
void damage_record(const folder *run, catalog *list, catalog_item *item, const char *name);

typedef ARRAY(entry_name) damage_suspects;

/* After a read of the run's child `name` has failed: finds out which of its files are damaged, and
 * records them. Of the packs, only the suspects are read, and the others are checked for their
 * size. It does nothing in a folder that merely holds checkpoints. */
void damage_investigate(const folder *run, const char *name, const damage_suspects *packs);

/* After that child has passed a check: reads again the files that its records name. */
void damage_reconsider(const folder *run, const char *name);

/* For the path of a checkpoint or of a label: opens the folder that holds the checkpoint. */
ckptd_code damage_open_run_of(const char *path, folder *run, entry_name *name, ckptd_error *error);

#endif

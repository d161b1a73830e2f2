/* Where the files lie that a save may link for the packs of its base, and which it must not.
 *
 * The witness is the newest sound checkpoint that will be kept beside the save. If the two share no
 * file, no single file is in all that is kept. So an unchanged pack needs two copies, and saves
 * take turns at them. */
#ifndef CKPTD_DAEMON_PIPELINE_PACK_SOURCES_H
#define CKPTD_DAEMON_PIPELINE_PACK_SOURCES_H

#include "common/format/file_list.h"
#include "common/repo/integrity/damage.h"
#include "daemon/pipeline/base_index.h"

/* The witness, the base and those before it. Older checkpoints are not read. */
#define PACK_SOURCES_MAX_CHECKPOINTS 5

typedef struct pack_source {
    const folder *home;
    catalog_item *item; /* NULL for a spare */
    short_name name;
    uint64_t inode; /* 0 if the file is missing */
    bool is_witnessed;
} pack_source;

/* Separate files with the bytes of one pack. If the witness has one, it is the first. */
typedef struct pack_copies {
    pack_source items[2];
    size_t count;
    bool has_lost_one; /* a further copy is damaged */
} pack_copies;

typedef struct searched_checkpoint {
    catalog_item *item;
    folder opened;
    file_list files;
} searched_checkpoint;

typedef struct pack_sources {
    const folder *run;
    const catalog *list;
    uint32_t rank;
    damaged_files damage;
    catalog_item *witness; /* NULL if the save will be kept alone */
    bool needs_spares;     /* the witness may be removed, and be the last that has its copies */
    folder spares;
    searched_checkpoint searched[PACK_SOURCES_MAX_CHECKPOINTS]; /* read as they are needed */
    size_t searched_count;
} pack_sources;

/* It borrows all that it is given. Whatever the result, pack_sources_close must follow. */
ckptd_code pack_sources_open(pack_sources *self, const folder *run, catalog *list,
                             const folder *epoch, uint32_t rank, const save_meta *meta,
                             catalog_item *base, ckptd_error *error);

/* Leaves out the files that are known to be damaged. The result points into `self`. */
pack_copies pack_sources_find(pack_sources *self, const file_record *pack);

void pack_sources_close(pack_sources *self);

#endif

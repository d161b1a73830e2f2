/* The files that a checkpoint's manifest and indexes list, each with its size and hash. It is for
 * work on whole files: finding which are damaged, and which hold the same bytes. */
#ifndef CKPTD_FORMAT_FILE_LIST_H
#define CKPTD_FORMAT_FILE_LIST_H

#include "common/format/manifest.h"

typedef enum file_kind {
    FILE_KIND_INDEX,
    FILE_KIND_PACK,
    FILE_KIND_STOCK, /* or any other large file of a capture */
    FILE_KIND_SIDE
} file_kind;

typedef struct listed_file {
    const char *name;
    file_record record;
    uint32_t rank;
    file_kind kind;
} listed_file;

/* Zeroed, it is empty. */
typedef struct file_list {
    listed_file *items;
    size_t count;
    size_t capacity;
    arena names;
} file_list;

/* Adds a rank's index, and then the files that it lists. If the index cannot be read, it fails and
 * has added the index alone. A rank that the checkpoint does not have adds nothing. */
ckptd_code file_list_add_rank(file_list *list, store checkpoint, const manifest *root,
                              uint32_t rank, ckptd_error *error);

/* The same for all ranks. It goes on past an index that is damaged or cannot be read. */
ckptd_code file_list_add_all(file_list *list, store checkpoint, const manifest *root,
                             ckptd_error *error);

/* These give NULL if there is none. */
const listed_file *file_list_find_name(const file_list *list, const char *name);
const listed_file *file_list_find_record(const file_list *list, uint32_t rank,
                                         const file_record *record);

void file_list_free(file_list *list);

/* Reads all of a file, and a pack past the page cache. An edited side file passes. */
ckptd_code listed_file_check(store checkpoint, const listed_file *listed, ckptd_error *error);

#endif

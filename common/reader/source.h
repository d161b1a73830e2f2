/* What a path that a user gave turns out to be: a run, one checkpoint's folder, a lone file, or a
 * folder of those. */
#ifndef CKPTD_READER_SOURCE_H
#define CKPTD_READER_SOURCE_H

#include "common/reader/lone_items.h"

typedef struct source {
    char asked[PATH_MAX]; /* the path as it was given */
    folder top;           /* of a lone file, it is closed and has the file's path */
    bool is_run;          /* or a folder of lone files */
    bool takes_files;
    catalog list; /* a sole checkpoint is one item, whose membership is CKPTD_ALONE */
} source;

/* Whatever the result, source_close must follow each. The first refuses a lone file and passes over
 * those in a folder, since they are changed with the system's own tools. */
ckptd_code source_open(const char *path, source *opened, ckptd_error *error);
ckptd_code source_open_to_read(const char *path, source *opened, ckptd_error *error);
ckptd_code source_open_run(const folder *run, source *opened, ckptd_error *error);

/* Lists a run again. For a sole checkpoint it follows the path again, which may be a label or a
 * name that has passed to a newer one. After a failure only source_close may follow. */
ckptd_code source_refresh(source *opened, ckptd_error *error);

/* As catalog_item_open and catalog_item_explain. */
ckptd_code source_open_item(const source *from, catalog_item *item, folder *opened,
                            ckptd_error *error);
ckptd_code source_explain(const source *from, catalog_item *item, const folder *opened,
                          ckptd_error *error);

/* For an item that is a lone file. `place` is left closed, with the file's path. */
ckptd_code source_open_file(const source *from, catalog_item *item, folder *place,
                            lone_file **opened, ckptd_error *error);

/* The result points into `path` and `item`, and has no labels. */
ckptd_info source_describe(const char *path, const catalog_item *item);

void source_close(source *opened);

#endif

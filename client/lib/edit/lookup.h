/* From the paths and names that a user gives to the children of a folder. */
#ifndef CKPTD_LIB_EDIT_LOOKUP_H
#define CKPTD_LIB_EDIT_LOOKUP_H

#include "common/reader/source.h"

typedef struct split_path {
    char parent[PATH_MAX];
    entry_name name;
} split_path;

/* The last level is not followed, unless it is "." or "..". */
ckptd_code lookup_split(const char *path, split_path *split, ckptd_error *error);

/* Lists the folder at `path` as a run, with the links in its plain folders. Whatever the result,
 * source_close must follow. */
ckptd_code lookup_open_run(const char *path, source *run, ckptd_error *error);
ckptd_code lookup_refresh(source *run, ckptd_error *error);

/* Gives a job that is moving a name a moment to finish. */
void lookup_await_names(const folder *run);

/* The name that `name` leads to through any number of labels. It may be `name` itself. */
const char *lookup_follow_labels(const catalog *list, const char *name);

/* The checkpoint that a reader of `from` would take first, as long as its manifest can be read. */
ckptd_code lookup_choose(source *from, bool has_step, int64_t step, const ckptd_hooks *hooks,
                         catalog_item **chosen, ckptd_error *error);

/* Checks every stored byte of the checkpoint in `parent`. */
ckptd_code lookup_verify(const folder *parent, const char *name, const ckptd_hooks *hooks,
                         ckptd_error *error);

#endif

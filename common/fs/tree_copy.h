/* Copying a folder with all that is in it. */
#ifndef CKPTD_FS_TREE_COPY_H
#define CKPTD_FS_TREE_COPY_H

#include "common/fs/file.h"

/* Makes the folder `name` in `parent`, with bytes of its own for every file in `original`, and
 * syncs all of it. Links are copied as links, and a file that the folder has already is left. The
 * `progress` hook gets the bytes so far, and a total of 0. After a failure the caller removes what
 * there is. */
ckptd_code tree_copy(const folder *original, const folder *parent, const char *name,
                     const ckptd_hooks *hooks, ckptd_error *error);

/* The same for one file, which keeps its name. */
ckptd_code tree_copy_file(const folder *from, const char *name, const folder *to,
                          const ckptd_hooks *hooks, ckptd_error *error);

/* As folder_rename, for a directory that may lie in an overlay's lower layer. Such a one is copied
 * to `draft`, which is renamed, and only then removed. After a crash there may be both. */
ckptd_code tree_move(const folder *parent, const char *from, const char *to, const char *draft,
                     const ckptd_hooks *hooks, ckptd_error *error);

/* Makes the folders of `path` below `root`, following no link, and opens the last. *name is the
 * rest of the path. */
ckptd_code tree_make_parents(const folder *root, const char *path, folder *parent,
                             const char **name, ckptd_error *error);

#endif

/* The copy of a checkpoint that takes its second name. It shares no file with the checkpoint, so
 * damage to one folder leaves the other. */
#ifndef CKPTD_REPO_INTEGRITY_SECOND_COPY_H
#define CKPTD_REPO_INTEGRITY_SECOND_COPY_H

#include "common/fs/file.h"

/* As tree_copy. But a pack that has not changed since `earlier`, the folder that has the second
 * name now, is linked from there. `earlier` may be closed. */
ckptd_code second_copy_make(const folder *original, const folder *earlier, const folder *parent,
                            const char *name, const ckptd_hooks *hooks, ckptd_error *error);

#endif

/* Setting and removing labels from outside the job that writes the run. */
#ifndef CKPTD_LIB_EDIT_LABELLING_H
#define CKPTD_LIB_EDIT_LABELLING_H

#include "common/reader/source.h"

/* As ckptd_label. `labelled` is an item of `run`, which the caller closes whatever the result. */
ckptd_code labelling_set(const char *path, const char *name, const ckptd_label_options *options,
                         source *run, catalog_item **labelled, ckptd_error *error);

/* As ckptd_unlabel. */
ckptd_code labelling_remove(const char *path, const char *name, ckptd_error *error);

/* Removes the label `name` if it points at `target`, or that is NULL. It needs no free space, and
 * does not sync the run. */
ckptd_code labelling_drop(const folder *run, const char *name, const char *target,
                          ckptd_error *error);

/* Undoes that if it can, unless the name has been taken meanwhile. */
void labelling_restore(const folder *run, const char *name, const char *target);

#endif

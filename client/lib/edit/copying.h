/* Copying a checkpoint, so that the copy is whole and verified, or not there at all. */
#ifndef CKPTD_LIB_EDIT_COPYING_H
#define CKPTD_LIB_EDIT_COPYING_H

#include "client/lib/edit/lookup.h"

/* As ckptd_copy. `made` is where the copy lies. */
ckptd_code copying_run(const char *path, const char *target, const ckptd_copy_options *options,
                       split_path *made, ckptd_error *error);

#endif

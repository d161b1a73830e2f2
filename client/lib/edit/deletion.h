/* Deleting checkpoints from outside the job that writes the run. */
#ifndef CKPTD_LIB_EDIT_DELETION_H
#define CKPTD_LIB_EDIT_DELETION_H

#include "common/reader/source.h"

/* As ckptd_delete. `deleted` are items of `run`, with the labels that they had. Whatever the
 * result, the caller closes `run` and frees deleted->items. */
ckptd_code deletion_run(const char *path, const ckptd_delete_options *options, source *run,
                        catalog_items *deleted, ckptd_error *error);

#endif

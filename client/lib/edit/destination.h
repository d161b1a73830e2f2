/* Where a copy goes, by the rules of cp(1). */
#ifndef CKPTD_LIB_EDIT_DESTINATION_H
#define CKPTD_LIB_EDIT_DESTINATION_H

#include "client/lib/edit/lookup.h"

typedef struct destination {
    split_path path;
    folder parent;
    size_t made_levels; /* of the parent's path, from its end */
    bool may_replace;
} destination;

/* `asked` is the copy's path, or a folder for it to lie in under `own_name`. Missing folders are
 * made. Whatever the result, destination_close must follow. */
ckptd_code destination_open(const char *asked, const char *own_name, const folder *original,
                            bool may_replace, destination *opened, ckptd_error *error);

/* Durably renames the folder at `draft`, a path from the parent, into its place. */
ckptd_code destination_publish(const destination *place, const char *draft,
                               const ckptd_hooks *hooks, ckptd_error *error);

/* Removes the folders that were made, if they are empty. */
void destination_close(destination *place);

#endif

/* Removing checkpoints in two steps, so that no crash leaves a part of one listed. */
#ifndef CKPTD_REPO_TRASH_H
#define CKPTD_REPO_TRASH_H

#include "common/repo/catalog.h"

/* Renames `expired` into the folder at `trash_path`. The renames go by path from the run, so a
 * fenced writer removes nothing. It tries them all, and returns the last failure. Those that it did
 * not move, be it that they were gone or replaced already, are taken out of `expired`. */
ckptd_code trash_put(const folder *run, const char *trash_path, catalog_items *expired,
                     ckptd_error *error);

/* Undoes that for one of them. */
ckptd_code trash_take_back(const folder *run, const char *trash_path, const catalog_item *item,
                           ckptd_error *error);

/* Deletes the checkpoints that lie in `trash`, after making sure that their renames are durable. */
ckptd_code trash_empty(const folder *run, const folder *trash, ckptd_error *error);

#endif

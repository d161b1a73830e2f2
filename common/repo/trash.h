/* Removing checkpoints in two steps, so that no crash leaves a part of one listed. */
#ifndef CKPTD_REPO_TRASH_H
#define CKPTD_REPO_TRASH_H

#include "common/repo/catalog.h"

/* Renames `expired` into the epoch at `epoch_path`. The renames go by path from
 * the run, so a fenced writer removes nothing. It tries them all, and returns the last failure. */
ckptd_code trash_put(const folder *run, const char *epoch_path, const catalog *expired,
                     ckptd_error *error);

/* Deletes the checkpoints that lie in `epoch`, after making sure that their renames are durable. */
ckptd_code trash_empty(const folder *run, const folder *epoch, ckptd_error *error);

#endif

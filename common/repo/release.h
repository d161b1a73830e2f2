/* Removal for a framework that rotates its checkpoints by name. It takes only the name away. What
 * then bears no name of its own, and has no link, is left to a retention policy. */
#ifndef CKPTD_REPO_RELEASE_H
#define CKPTD_REPO_RELEASE_H

#include "common/repo/removal.h"

/* Frees the name `asked->label`, unless `displaced` is set. Then prunes, by `asked->policy`, the
 * members of the lineage that have their default names; the others count, and stay. A lineage of 0
 * has no members. With `with_checkpoint`, a folder from outside the lineage is removed too, if it
 * bears a name that its save gave it and a member can stand in for it.
 *
 * What goes is moved into the epoch, durably; trash_empty deletes it. What must stay is no error.
 */
ckptd_code release_apply(const namer *writer, const removal *asked, ckptd_error *error);

#endif

/* Advisory locks that say who is alive. They save waiting and give clear refusals; the safety of
 * commits never rests on them, since some filesystems have none or keep them per node. */
#ifndef CKPTD_FS_LOCKFILE_H
#define CKPTD_FS_LOCKFILE_H

#include "common/fs/folder.h"

typedef struct lock_owner {
    char host[HOST_NAME_MAX + 1]; /* empty if unknown */
    uint64_t pid;
    bool is_elsewhere; /* it signed on another host, or through another mount */
} lock_owner;

typedef enum lock_state {
    LOCK_ABSENT, /* there is no such file */
    LOCK_FREE,
    LOCK_HELD,
    LOCK_UNSURE /* it seems free, but its owner's lock may not be visible from here */
} lock_state;

/* Creates the file if need be, locks it and signs it. The lock lasts while *fd or a duplicate that
 * was sent elsewhere is open; close it with forkguard_close. If another process holds it, the
 * result is CKPTD_ERR_LOCKED and `owner` says which. */
ckptd_code lockfile_take(const folder *parent, const char *name, int *fd, lock_owner *owner,
                         ckptd_error *error);

/* Creates a signed file that must not exist, and does not lock it. */
ckptd_code lockfile_create(const folder *parent, const char *name, ckptd_error *error);

/* Takes a lock that others may hold too, on a file that exists. If *fd is open already,
 * its lock becomes such a one. */
ckptd_code lockfile_share(const folder *parent, const char *name, int *fd, ckptd_error *error);

void lockfile_release(int fd);

ckptd_code lockfile_probe(const folder *parent, const char *name, lock_state *state,
                          lock_owner *owner, ckptd_error *error);

#endif

/* The hidden names by way of which lone files are written, and checkpoints are copied, deleted and
 * labelled. They lie beside those, since that folder may be no run, and no listing shows them. What
 * a killed process leaves under them is deleted by the next one that changes that folder. */
#ifndef CKPTD_REPO_SCRATCH_H
#define CKPTD_REPO_SCRATCH_H

#include "common/format/names.h"
#include "common/fs/folder.h"

/* A folder that is locked for as long as it is in use. */
typedef struct scratch {
    const folder *parent;
    short_name name;
    folder opened;
    int lock_fd;
} scratch;

/* Whatever the result, scratch_end must follow. That deletes it, with all that is in it. */
ckptd_code scratch_begin(const folder *parent, scratch *made, ckptd_error *error);
void scratch_end(scratch *made);

/* A fresh name for a link that keeps a checkpoint for a moment. */
short_name scratch_pin_name(void);

/* Takes `name` out of sight by one rename. */
ckptd_code scratch_hide(const folder *parent, const char *name, short_name *hidden,
                        ckptd_error *error);

/* The same, but deletes it in place if the disk has no room for one more name, or it lies in an
 * overlay's lower layer. `hidden` is then empty, as it is after a failure. */
ckptd_code scratch_discard(const folder *parent, const char *name, short_name *hidden,
                           ckptd_error *error);

/* Deletes all that was hidden, after making the renames durable, and all that was left behind. Only
 * a failure with the first kind is returned. */
ckptd_code scratch_sweep(const folder *parent, ckptd_error *error);

#endif

/* The run that a handle writes: its directory, and the epoch that it writes in. It does not change
 * while the handle is open. */
#ifndef CKPTD_LIB_SESSION_OPEN_RUN_H
#define CKPTD_LIB_SESSION_OPEN_RUN_H

#include "client/lib/base/config.h"
#include "common/repo/epoch.h"
#include "proto/message.h"

typedef struct open_run {
    folder folder;
    char absolute_path[PATH_MAX];
    dev_t device;
    ino_t inode;
    char key[MESSAGE_RUN_KEY_BYTES]; /* under which the daemon holds this rank's slot */
    epoch epoch;
    bool only_files; /* there is no run: the folder only holds a place, and the paths are a title */
} open_run;

/* Whatever follows, open_run_close must too. */
void open_run_init(open_run *self);

/* Opens the directory, and makes it if it is missing. It refuses another tool's checkpoint. */
ckptd_code open_run_make_folder(open_run *self, const char *directory, uint32_t rank,
                                ckptd_error *error);

/* In place of a run, for a handle of lone files. */
ckptd_code open_run_for_files(open_run *self, const char *title, ckptd_error *error);

/* Rank 0 begins an epoch, and the others join the one that `joined_epoch` names. */
ckptd_code open_run_enter_epoch(open_run *self, const handle_config *config, uint64_t joined_epoch,
                                ckptd_error *error);

/* `finished` is as in epoch_end. */
void open_run_close(open_run *self, bool finished);

#endif

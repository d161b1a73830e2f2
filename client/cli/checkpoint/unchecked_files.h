/* The files in a folder that a verification of it passes over, though it may seem to cover them. */
#ifndef CKPTD_CLI_CHECKPOINT_UNCHECKED_FILES_H
#define CKPTD_CLI_CHECKPOINT_UNCHECKED_FILES_H

#include "ckptd.h"

/* Names them on standard error: lone files that lie in a run, and in a folder of lone files those
 * that have such a name and no hashes. `listing` is that of `path`. */
void unchecked_files_mention(const char *path, const ckptd_listing *listing);

#endif

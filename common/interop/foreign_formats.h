/* Recognising the checkpoints of other tools, so that one is never taken for an empty run. */
#ifndef CKPTD_INTEROP_FOREIGN_FORMATS_H
#define CKPTD_INTEROP_FOREIGN_FORMATS_H

#include <stdbool.h>

#include "common/fs/folder.h"

/* Fails with CKPTD_ERR_UNSUPPORTED, and says what to do, if `path` is such a checkpoint. A run is
 * none, and nor is a folder that only holds some. What cannot be read is left to the caller. */
ckptd_code foreign_formats_refuse(const char *path, ckptd_error *error);

/* If the folder holds such checkpoints, appends a sentence about them to the message. */
bool foreign_formats_mention(const char *path, ckptd_error *error);

/* The same as foreign_formats_refuse, for a caller that wants safetensors and has found none at
 * `path`. */
ckptd_code foreign_formats_refuse_import(const char *path, ckptd_error *error);

/* CKPTD_ERR_INVALID if a folder that is to be a run is one of our own checkpoints. */
ckptd_code foreign_formats_refuse_checkpoint(const folder *run, ckptd_error *error);

#endif

/* Small JSON files that ranks leave for each other in an epoch's folder. They need not survive a
 * crash, but are whole or absent. */
#ifndef CKPTD_REPO_MARKER_FILE_H
#define CKPTD_REPO_MARKER_FILE_H

#include "common/fs/folder.h"
#include "common/util/json.h"

/* Deletes the tree. */
ckptd_code marker_file_write(const folder *parent, const char *name, json_out *contents,
                             ckptd_error *error);

/* The caller deletes *contents. */
ckptd_code marker_file_read(const folder *parent, const char *name, cJSON **contents,
                            ckptd_error *error);

#endif

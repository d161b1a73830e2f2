/* Opening the files that a checkpoint must have, where absence or a wrong size proves damage. */
#ifndef CKPTD_FORMAT_REQUIRED_FILE_H
#define CKPTD_FORMAT_REQUIRED_FILE_H

#include "common/fs/file.h"

ckptd_code required_file_open_any_size(const folder *checkpoint, const char *name, file *opened,
                                       uint64_t *size_bytes, ckptd_error *error);
ckptd_code required_file_open(const folder *checkpoint, const char *name, uint64_t size_bytes,
                              file *opened, ckptd_error *error);

/* Puts the file's path before an error that came from its contents. */
ckptd_code required_file_blame(const file *opened, ckptd_error *error);

#endif

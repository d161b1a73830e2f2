/* Opening the files that a checkpoint must have, where absence or a wrong size proves damage. */
#ifndef CKPTD_FORMAT_MEMBER_H
#define CKPTD_FORMAT_MEMBER_H

#include "proto/base/file.h"

ckptd_code member_open_any_size(const folder *checkpoint, const char *name, file *opened,
                                uint64_t *size_bytes, ckptd_error *error);
ckptd_code member_open(const folder *checkpoint, const char *name, uint64_t size_bytes,
                       file *opened, ckptd_error *error);

/* Puts the file's path before an error that came from its contents. */
ckptd_code member_blame(const file *opened, ckptd_error *error);

#endif

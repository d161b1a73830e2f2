/* Writes a model of a checkpoint as a folder of safetensors files. */
#ifndef CKPTD_LIB_EXPORT_EXPORT_H
#define CKPTD_LIB_EXPORT_EXPORT_H

#include "common/util/error.h"

/* The mistakes that show without a look at the checkpoint. */
ckptd_code export_check(const char *out_directory, const ckptd_export_options *options,
                        ckptd_error *error);

/* As ckptd_export, with checked arguments. */
ckptd_code export_run(const char *path, const char *out_directory,
                      const ckptd_export_options *options, ckptd_error *error);

#endif

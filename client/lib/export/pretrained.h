/* The folders in a captured checkpoint that save_pretrained wrote: weights under one of its names,
 * with their config beside them. The Trainer's checkpoint is one, with its own state added. */
#ifndef CKPTD_LIB_EXPORT_PRETRAINED_H
#define CKPTD_LIB_EXPORT_PRETRAINED_H

#include <stdbool.h>

#include "ckptd.h"

/* Whether the captured file at `path` holds the weights of such a folder. */
bool pretrained_is_weights(const ckptd_reader *reader, const char *path);

/* For the path of such weights. */
bool pretrained_is_adapter(const char *weights_path);

/* The name that the captured file at `path` has in an export of those weights. NULL if it lies
 * outside their folder, holds them or other tensors, or is the state of training. */
const char *pretrained_exported_name(const ckptd_reader *reader, const char *weights_path,
                                     const char *path, ckptd_format format);

#endif

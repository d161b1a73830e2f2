/* Mending a checkpoint's damaged files from the checkpoints beside it. */
#ifndef CKPTD_CLI_CHECKPOINT_REPAIR_H
#define CKPTD_CLI_CHECKPOINT_REPAIR_H

#include <cjson/cJSON.h>

/* Adds an object to the array `repairs` for each damaged file: "file", "mended", and then "source"
 * or "reason". Returns how many were mended. */
size_t repair_checkpoint(const char *path, cJSON *repairs);

#endif

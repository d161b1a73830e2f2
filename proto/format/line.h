/* A tensor's line in an index, read and checked but for its chunks. */
#ifndef CKPTD_FORMAT_LINE_H
#define CKPTD_FORMAT_LINE_H

#include "proto/base/json.h"

/* It points into itself and into the JSON, so it must not be moved or outlive that. */
typedef struct tensor_line {
    ckptd_tensor
        tensor;         /* as in a table: replicas is 2 for any replica, and replica 1 for a copy */
    const char *sample; /* of a replica */
    uint64_t shape[CKPTD_MAX_DIMS];
    uint64_t offset[CKPTD_MAX_DIMS];
    uint64_t extent[CKPTD_MAX_DIMS];
} tensor_line;

ckptd_code line_read_tensor(json_in *in, const cJSON *object, tensor_line *line);

#endif

/* A tensor's line in an index, read and checked. */
#ifndef CKPTD_FORMAT_LINE_H
#define CKPTD_FORMAT_LINE_H

#include "proto/format/index.h"

/* It points into itself and into the JSON, so it must not be moved or outlive that. */
typedef struct tensor_line {
    ckptd_tensor tensor; /* as in a table: any replica has replicas 2, and a copy replica 1 */
    uint64_t shape[CKPTD_MAX_DIMS];
    uint64_t offset[CKPTD_MAX_DIMS];
    uint64_t extent[CKPTD_MAX_DIMS];
} tensor_line;

/* All but its chunks. */
ckptd_code line_read_tensor(json_in *in, const cJSON *object, tensor_line *line);

/* One item of "chunks". first_pack is added to its pack's number. */
chunk_place line_read_chunk(json_in *in, const cJSON *item, size_t first_pack, uint64_t raw_bytes);

#endif

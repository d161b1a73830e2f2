/* A tensor's line in an index, read and checked. */
#ifndef CKPTD_FORMAT_INDEX_ENTRY_H
#define CKPTD_FORMAT_INDEX_ENTRY_H

#include "common/format/index.h"

/* It points into itself and into the JSON, so it must not be moved or outlive that. */
typedef struct index_entry {
    ckptd_tensor tensor; /* as in a table: any replica has replicas 2, and a copy replica 1 */
    uint64_t shape[CKPTD_MAX_DIMS];
    uint64_t offset[CKPTD_MAX_DIMS];
    uint64_t extent[CKPTD_MAX_DIMS];
} index_entry;

/* All but its chunks. */
ckptd_code index_entry_read_tensor(json_in *in, const cJSON *object, index_entry *line);

/* One item of "chunks". first_pack is added to its pack's number. */
chunk_place index_entry_read_chunk(json_in *in, const cJSON *item, size_t first_pack,
                                   uint64_t raw_bytes);

#endif

/* The lines of an index, parsed and checked. */
#ifndef CKPTD_FORMAT_INDEX_ENTRY_H
#define CKPTD_FORMAT_INDEX_ENTRY_H

#include "common/format/index.h"

/* It points into itself and into the JSON, so it must not be moved or outlive that. */
typedef struct index_entry {
    ckptd_tensor tensor; /* as in a table: any replica has replicas 2, and a copy replica 1 */
    uint64_t shape[CKPTD_MAX_DIMS];
    uint64_t offset[CKPTD_MAX_DIMS];
    uint64_t extent[CKPTD_MAX_DIMS];
    uint64_t view[1 + CKPTD_MAX_DIMS];
} index_entry;

/* What to do with each kind of line. One that is NULL skips its lines, and so do kinds that this
 * release does not know. A callback reports through in->error; `object` is the line. */
typedef struct index_entry_handlers {
    ckptd_code (*on_save)(void *context, json_in *in, const cJSON *object);
    /* `line` has all but the chunks, and may be changed. */
    ckptd_code (*on_tensor)(void *context, json_in *in, const cJSON *object, index_entry *line);
    /* The numbers are 0, 1, 2 and so on. */
    ckptd_code (*on_pack)(void *context, const pack_line *line, ckptd_error *error);
    ckptd_code (*on_file)(void *context, json_in *in, const cJSON *object);
} index_entry_handlers;

/* Goes through a rank's index, with the checks of index_scan. */
ckptd_code index_entry_read_all(store checkpoint, uint32_t rank, const file_record *expected,
                                const index_entry_handlers *handlers, void *context,
                                ckptd_error *error);

/* One item of "chunks". first_pack is added to its pack's number. */
chunk_place index_entry_read_chunk(json_in *in, const cJSON *item, size_t first_pack,
                                   uint64_t raw_bytes);

#endif

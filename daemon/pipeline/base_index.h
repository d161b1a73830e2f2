/* A rank's part of the newest checkpoint, laid beside the parcels of the save under way. */
#ifndef CKPTD_DAEMON_PIPELINE_BASE_INDEX_H
#define CKPTD_DAEMON_PIPELINE_BASE_INDEX_H

#include "daemon/pipeline/chunk_list.h"

#define BASE_INDEX_END SIZE_MAX

typedef struct base_index_pack {
    file_record record;
    uint64_t raw_bytes;
    uint64_t end_offset; /* of its last chunk */
    size_t first;        /* its parcels, chained by base_index_part.next */
    size_t last;
    /* It has a chunk that this save lacks, or lists in another order. */
    bool is_unfit;
} base_index_pack;

typedef struct base_index_part {
    folder checkpoint;
    ARRAY(base_index_pack) packs;
    size_t *next; /* by parcel */
} base_index_part;

/* Gives each parcel that has one its earlier chunk, and in has_nan its tensor's flag. It fails, and
 * leaves the parcels without, if there is no sound part of that rank and codec in the run itself.
 * Whatever the result, base_index_free must follow. */
ckptd_code base_index_load(const folder *run, uint32_t rank, ckptd_codec codec, chunk_list *list,
                           base_index_part *loaded, ckptd_error *error);

void base_index_free(base_index_part *loaded);

#endif

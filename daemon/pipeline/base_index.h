/* The base of a save is the run's newest checkpoint. This pairs each chunk of the save with the
 * chunk that the same rank stored there for the same part of the same tensor. */
#ifndef CKPTD_DAEMON_PIPELINE_BASE_INDEX_H
#define CKPTD_DAEMON_PIPELINE_BASE_INDEX_H

#include "common/repo/catalog.h"
#include "daemon/pipeline/chunk_list.h"

#define BASE_INDEX_END SIZE_MAX

typedef struct base_index_pack {
    file_record record;
    uint64_t raw_bytes;
    uint64_t end_offset; /* of its last chunk */
    size_t first;        /* its chunks, chained by base_index.next */
    size_t last;
    /* It has a chunk that this save lacks, or lists in another order. */
    bool cannot_link;
} base_index_pack;

typedef struct base_index {
    catalog_item *item;
    folder checkpoint;
    ARRAY(base_index_pack) packs;
    size_t *next; /* by chunk */
} base_index;

/* Gives each chunk that has one its place in the base, and in has_nan its tensor's flag. It fails,
 * and leaves the chunks without, if there is no sound part of that rank and codec in the run
 * itself. Whatever the result, base_index_free must follow. */
ckptd_code base_index_load(const folder *run, catalog *checkpoints, uint32_t rank,
                           ckptd_codec codec, chunk_list *list, base_index *loaded,
                           ckptd_error *error);

void base_index_free(base_index *loaded);

#endif

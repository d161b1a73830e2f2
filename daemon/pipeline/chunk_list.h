/* A rank's part of a save, cut into the chunks that are hashed and stored one by one, and where
 * each of them has gone. The index is written from this once all have. */
#ifndef CKPTD_DAEMON_PIPELINE_CHUNK_LIST_H
#define CKPTD_DAEMON_PIPELINE_CHUNK_LIST_H

#include "common/format/index.h"
#include "proto/slot_table.h"

/* Chunks that are expected to stay as they are get packs of their own, which a later save can
 * link. Those are written first. */
typedef enum chunk_group { GROUP_STABLE, GROUP_VOLATILE, GROUP_LINKED, GROUP_COUNT } chunk_group;

typedef struct chunk_desc {
    chunk_place place; /* with has_base, that in the base until it has its own */
    uint32_t tensor;
    uint32_t raw_bytes;
    uint16_t number; /* among its tensor's chunks */
    uint8_t group;   /* a chunk_group */
    bool has_nan;
    bool has_base;    /* the base (base_index.h) has a chunk of its name, number, dtype and size */
    bool has_changed; /* from that chunk, as far as is known yet */
    bool looks_same;  /* by its fingerprint, as in the last save */
} chunk_desc;

typedef struct chunk_list {
    const table *layout;
    ARRAY(chunk_desc) all; /* in the order of the table */
    ARRAY(file_record) packs;
    size_t linked_packs;               /* the first ones */
    uint64_t group_bytes[GROUP_COUNT]; /* of the chunks to come too */
    size_t next_tensor;
    uint64_t next_offset;
} chunk_list;

chunk_list chunk_list_begin(const table *layout);
void chunk_list_free(chunk_list *list);

/* Cuts chunks until there are `count`, or the table is at its end. A save in windows is cut as it
 * goes, since nothing vouches for its size. */
ckptd_code chunk_list_cut(chunk_list *list, size_t count, ckptd_error *error);

uint64_t chunk_list_slot_offset(const table *layout, const chunk_desc *which);

/* Where size_bytes of a chunk's row-major data can be read, from `skipped` bytes on. That is in
 * the slot, or in `scratch` if the tensor lies in another order. The slot holds all of the save. */
const char *chunk_list_bytes(const table *layout, const chunk_desc *which, const char *slot,
                             size_t skipped, size_t size_bytes, char *scratch);

void chunk_list_regroup(chunk_list *list, chunk_desc *which, chunk_group group);

/* Adds the lines of all tensors and packs. */
ckptd_code chunk_list_index(const chunk_list *list, index_writer *index, ckptd_error *error);

#endif

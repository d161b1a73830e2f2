/* The tensor table: it says what a slot holds, and travels in the slot itself. */
#ifndef CKPTD_PROTO_SLOT_TABLE_H
#define CKPTD_PROTO_SLOT_TABLE_H

#include "common/util/error.h"
#include "common/util/size.h"

#define SLOT_TABLE_MAX_BYTES (64 * MIB)

/* In the machine's byte order, a table is a slot_table_header and then, per tensor: a
 * slot_table_record; the shape, part_offset, part_extent and view as 64-bit numbers; with
 * SLOT_TABLE_HAS_ORDER, axis_order as 32-bit numbers; the name and a NUL; for an alias, its
 * target's name and a NUL; and zeros up to a multiple of 8 bytes. */
#define SLOT_TABLE_MAGIC 0x31544b43U /* "CKT1" */

typedef struct slot_table_header {
    uint32_t magic;
    uint32_t count;
} slot_table_header;

typedef struct slot_table_record {
    uint64_t offset; /* of the tensor's bytes in the slot; ranges rise and do not overlap */
    uint64_t size_bytes;
    uint64_t replica_group;
    uint16_t name_bytes; /* without the NUL */
    uint16_t alias_bytes;
    uint8_t dtype;
    uint8_t ndim;
    uint8_t part;
    uint8_t role; /* a slot_table_role, perhaps with the flags below */
} slot_table_record;

typedef enum slot_table_role {
    SLOT_TABLE_SOLE,
    SLOT_TABLE_REPLICA_WRITER,
    SLOT_TABLE_REPLICA_COPY
} slot_table_role;

#define SLOT_TABLE_HAS_ORDER 0x80U
#define SLOT_TABLE_HAS_VIEW 0x40U

/* Its bytes in the slot: none for a replica that another rank writes. */
uint64_t slot_table_data_bytes(const ckptd_tensor *tensor);

/* Tensors with their places in a slot. */
typedef struct table {
    ckptd_tensor *tensors; /* an alias has a size of 0 */
    uint64_t *offsets;
    size_t count;
    size_t further_shards; /* of those, how many have the name of an earlier one */
    uint64_t raw_bytes;    /* in the slot */
    void *copy;            /* what a parsed table's names and shapes point into */
} table;

/* For checked tensors. */
uint64_t slot_table_size(const table *layout);
void slot_table_write(const table *layout, void *target);

/* Copies `source`, which another process may be changing, and checks the copy: every tensor, and
 * that its range lies within [0, data_bytes). Whatever the result, slot_table_free must follow. */
ckptd_code slot_table_read(const void *source, uint64_t size_bytes, uint64_t data_bytes,
                           uint32_t ranks, table *parsed, ckptd_error *error);

void slot_table_free(table *layout);

#endif

/* The tensor table: it says what a slot holds, and travels in the slot itself. */
#ifndef CKPTD_WIRE_TABLE_H
#define CKPTD_WIRE_TABLE_H

#include "proto/base/error.h"
#include "proto/base/size.h"

#define TABLE_MAX_BYTES (64 * MIB)

/* In the machine's byte order, a table is a table_header and then, per tensor: a table_record; the
 * shape, part_offset and part_extent as 64-bit numbers; with TABLE_HAS_ORDER, axis_order as 32-bit
 * numbers; the name and a NUL; for an alias, its target's name and a NUL; and zeros up to a
 * multiple of 8 bytes. */
#define TABLE_MAGIC 0x31544b43U /* "CKT1" */

typedef struct table_header {
    uint32_t magic;
    uint32_t count;
} table_header;

typedef struct table_record {
    uint64_t offset; /* of the tensor's bytes in the slot; ranges rise and do not overlap */
    uint64_t size_bytes;
    uint64_t replica_group;
    uint16_t name_bytes; /* without the NUL */
    uint16_t alias_bytes;
    uint8_t dtype;
    uint8_t ndim;
    uint8_t part;
    uint8_t role; /* a table_role, perhaps with TABLE_HAS_ORDER */
} table_record;

typedef enum table_role { TABLE_SOLE, TABLE_REPLICA_WRITER, TABLE_REPLICA_COPY } table_role;

#define TABLE_HAS_ORDER 0x80U

/* Its bytes in the slot: none for a replica that another rank writes. */
uint64_t table_data_bytes(const ckptd_tensor *tensor);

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
uint64_t table_size(const table *layout);
void table_write(const table *layout, void *target);

/* Copies `source`, which another process may be changing, and checks the copy: every tensor, and
 * that its range lies within [0, data_bytes). Whatever the result, table_free must follow. */
ckptd_code table_read(const void *source, uint64_t size_bytes, uint64_t data_bytes, uint32_t ranks,
                      table *parsed, ckptd_error *error);

void table_free(table *layout);

#endif

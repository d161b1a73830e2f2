/* A slot as a faster source of a checkpoint's chunks. It is never trusted: a chunk is taken from it
 * only if it has the hash that the checkpoint's index gives. */
#ifndef CKPTD_LIB_READER_SLOT_SOURCE_H
#define CKPTD_LIB_READER_SLOT_SOURCE_H

#include "client/lib/reader/read_plan.h"
#include "proto/slot_table.h"

/* Zeroed, it holds nothing. */
typedef struct slot_source {
    const char *bytes; /* a mapping of its own, so the slot may go meanwhile */
    uint64_t size_bytes;
    table layout;
    name_map names;
} slot_source;

/* If it cannot be mapped or understood, it stays empty. */
void slot_source_open(slot_source *opened, int fd, uint64_t size_bytes, uint64_t table_offset,
                      uint64_t table_bytes);

/* Copies the whole of a piece's chunk to `raw`. If it returns false, `raw` is undefined. */
bool slot_source_copy(const slot_source *from, const piece *which, void *raw);

void slot_source_close(slot_source *opened);

#endif

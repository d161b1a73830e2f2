/* A slot as a faster source of a checkpoint's chunks. It is never trusted: a chunk is taken from it
 * only if it has the hash that the checkpoint's index gives. */
#ifndef CKPTD_READ_MEMORY_H
#define CKPTD_READ_MEMORY_H

#include "client/lib/read/pieces.h"
#include "client/lib/slot.h"
#include "proto/wire/table.h"

/* Zeroed, it holds nothing. */
typedef struct memory_source {
    const char *bytes; /* a mapping of its own, so the slot may go meanwhile */
    uint64_t size_bytes;
    slot_contents held;
    table layout;
    namemap names;
} memory_source;

/* If it cannot be mapped or understood, it stays empty. */
void memory_open(memory_source *opened, const slot *place);

/* Copies the whole of a piece's chunk to `raw`. If it returns false, `raw` is undefined. */
bool memory_copy(const memory_source *from, const piece *which, void *raw);

void memory_close(memory_source *opened);

#endif

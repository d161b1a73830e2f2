/* A dead trainer's slot as a cache of a checkpoint's chunks. It is never trusted: a chunk is taken
 * from it only if it has the hash that the checkpoint's index gives. */
#ifndef CKPTD_LIB_API_SLOT_SOURCE_H
#define CKPTD_LIB_API_SLOT_SOURCE_H

#include "common/reader/fetch.h"

/* It has a mapping of its own, so the slot may go meanwhile. If the slot cannot be mapped or
 * understood, the result is zeroed. */
chunk_cache slot_source_open(int fd, uint64_t size_bytes, uint64_t table_offset,
                             uint64_t table_bytes);

#endif

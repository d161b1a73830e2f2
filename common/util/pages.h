/* Mappings that start on a huge page's boundary, so that the kernel can back them with those. */
#ifndef CKPTD_UTIL_PAGES_H
#define CKPTD_UTIL_PAGES_H

#include <stddef.h>

#include "common/util/size.h"

#define HUGE_PAGE_BYTES (2 * MIB)

/* All return NULL and set errno on failure, and are undone with munmap. */

/* Private zeroed memory. */
void *pages_allocate(size_t size_bytes);

/* Maps shared memory, and keeps it out of forked children and core dumps. */
void *pages_map(int fd, size_t size_bytes, int protection);

/* Maps the first size_bytes for reading, twice in a row, so that a range can run past their end. */
void *pages_map_ring(int fd, size_t size_bytes);

#endif

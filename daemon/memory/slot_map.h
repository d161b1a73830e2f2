/* The daemon's view of a client's slots. */
#ifndef CKPTD_DAEMON_MEMORY_SLOT_MAP_H
#define CKPTD_DAEMON_MEMORY_SLOT_MAP_H

#include <sys/types.h>

#include "common/util/error.h"

/* A descriptor that is safe to map: it is memory, and can never shrink. */
typedef struct slot_map_file {
    int fd; /* owned */
    uint64_t size_bytes;
    uint64_t filled_bytes; /* that the client has touched; the rest would be charged to a reader */
    ino_t inode;
} slot_map_file;

/* Checks slot->fd and fills in the rest. It never waits for a disk. */
ckptd_code slot_map_check(slot_map_file *slot, ckptd_error *error);

/* A mapping that is kept from one save to the next, to spare its page faults. Zeroed, it is empty.
 */
typedef struct slot_map_view {
    const char *bytes;
    uint64_t size_bytes;
    ino_t inode;
} slot_map_view;

ckptd_code slot_map_view_map(slot_map_view *view, const slot_map_file *slot, ckptd_error *error);

/* This may free gigabytes, so it is not for the loop's thread. */
void slot_map_view_drop(slot_map_view *view);

#endif

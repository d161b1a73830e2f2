/* A slot: sealed shared memory that holds one save, and is used again and again. */
#ifndef CKPTD_LIB_SLOTS_SLOT_H
#define CKPTD_LIB_SLOTS_SLOT_H

#include "client/lib/cuda/staging.h"
#include "common/util/error.h"

typedef enum slot_state {
    SLOT_ABSENT,
    SLOT_KEEPERS, /* being made, pinned or freed; then only the keeper may look at the rest */
    SLOT_FREE,
    SLOT_BUSY
} slot_state;

/* The save that a slot holds whole. */
typedef struct slot_contents {
    uint64_t age; /* higher is newer; 0 for none */
    int64_t step; /* the rest only for a slot that was inherited */
    uint64_t table_offset;
    uint64_t table_bytes;
} slot_contents;

typedef struct slot {
    slot_state state;
    unsigned users; /* while it is busy */
    slot_contents held;
    int fd;
    char *bytes;
    uint64_t size_bytes;
    cuda_pins *pins;
    bool populated;
    bool pin_tried;
    bool tainted; /* a daemon may still be reading it, so it must never be written again */
} slot;

/* These leave `state` alone. */

/* Its pages are not there yet. On failure there is nothing to destroy. */
ckptd_code slot_create(slot *place, uint64_t size_bytes, ckptd_error *error);

/* Takes over a slot that another process made. It owns `fd` then, also on failure. */
ckptd_code slot_adopt(slot *place, int fd, ckptd_error *error);

/* Faults in a range that starts on a huge page's boundary and has never been written. */
void slot_warm(const slot *place, uint64_t offset, uint64_t size_bytes);

/* Maps a range whose pages exist, and leaves its bytes alone. */
void slot_populate(const slot *place, uint64_t offset, uint64_t size_bytes);

void slot_destroy(slot *place);

#endif

/* A slot: sealed shared memory that holds one save, and is used again and again.
 *
 *     ABSENT -> PREPARING -> FREE <-> BUSY -> TAINTED -> SPENT
 *        |       ^      |      |                           |
 *        v       |      v      +--> PREPARING <------------+
 *     INHERITED -+    ABSENT
 *
 * The pool's thread makes, faults in, pins and frees a slot without the lock. The slot is PREPARING
 * meanwhile, and no other thread may look at more than its state. */
#ifndef CKPTD_LIB_SLOTS_SLOT_H
#define CKPTD_LIB_SLOTS_SLOT_H

#include "client/lib/cuda/pins.h"
#include "common/util/error.h"

typedef enum slot_state {
    SLOT_ABSENT,
    SLOT_INHERITED, /* a dead trainer's, whose pages this process has not mapped yet */
    SLOT_PREPARING,
    SLOT_FREE,
    SLOT_BUSY,
    SLOT_TAINTED, /* busy, and a daemon or a device may go on using it after its last user */
    SLOT_SPENT    /* was tainted, so it is never written again */
} slot_state;

/* The save that a slot holds whole. */
typedef struct slot_contents {
    uint64_t age; /* higher is newer; 0 for none */
    int64_t step; /* the rest only for a slot that was inherited */
    uint64_t table_offset;
    uint64_t table_bytes;
} slot_contents;

/* Zeroed, it is absent. */
typedef struct slot {
    slot_state state;
    unsigned users; /* while it is busy or tainted */
    slot_contents contents;
    uint64_t
        shared_bytes; /* while it is busy: how much of it stock files take, if it holds those */
    int fd;           /* owned */
    char *bytes;
    uint64_t size_bytes;
    cuda_pins *pins;
    bool pin_tried; /* pinning that fails is not tried again */
} slot;

/* ---- Its life, under the handle's lock ---- */

/* For the pool. Aborts unless the table allows the move. */
void slot_move(slot *self, slot_state to);

/* Adds a user to a slot that has one. */
void slot_retain(slot *self);

/* The last user's release frees the slot for the next save, so the caller notifies those who wait.
 */
void slot_release(slot *self);

/* For a user of the slot. */
void slot_taint(slot *self);

/* For a user of the slot: what it holds is of no use, so it is the next to be overwritten. */
void slot_forget_contents(slot *self);

/* ---- Its memory. These leave `state` alone. ---- */

/* Its pages are not there yet. On failure there is nothing to destroy. */
ckptd_code slot_create(slot *self, uint64_t size_bytes, ckptd_error *error);

/* Takes over a slot that another process made. It owns `fd` then, also on failure. */
ckptd_code slot_adopt(slot *self, int fd, ckptd_error *error);

/* Faults in a range that starts on a huge page's boundary and has never been written. */
void slot_warm(const slot *self, uint64_t offset, uint64_t size_bytes);

/* Maps a range whose pages exist, and leaves its bytes alone. */
void slot_populate(const slot *self, uint64_t offset, uint64_t size_bytes);

void slot_destroy(slot *self);

#endif

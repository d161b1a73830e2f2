/* The daemon's side of a slot after its save is over. The slot still holds that save, so the daemon
 * keeps a descriptor: if the trainer dies, the next job restores from it and then saves into it.
 * Nothing rests on what a slot holds, since that job checks every chunk against the index.
 *
 * A snapshot has one owner at a time, a session or the cache, and only the loop touches it. */
#ifndef CKPTD_DAEMON_MEMORY_SNAPSHOT_H
#define CKPTD_DAEMON_MEMORY_SNAPSHOT_H

#include <stdint.h>

#include "common/util/pool.h"

typedef enum snapshot_state {
    SNAPSHOT_HELD,        /* by the session whose trainer saved it */
    SNAPSHOT_CACHED,      /* that trainer died, and no other has come yet */
    SNAPSHOT_HANDED_BACK, /* to the next trainer, whose session holds it until that one saves */
    SNAPSHOT_RELEASED     /* its descriptor is about to be closed */
} snapshot_state;

/* A slot, and where the table of its last save lies. */
typedef struct snapshot_slot {
    int fd; /* owned */
    uint64_t size_bytes;
    uint64_t table_offset;
    uint64_t table_bytes;
    int64_t step;
} snapshot_slot;

typedef struct snapshot {
    snapshot_state state;
    snapshot_slot slot;
    pool *closer;
    pool_task closing;
} snapshot;

/* Takes ownership of slot->fd. NULL, with that closed, if memory ran out. */
snapshot *snapshot_create(const snapshot_slot *slot, pool *closer);

/* To SNAPSHOT_CACHED or SNAPSHOT_HANDED_BACK. */
void snapshot_move(snapshot *self, snapshot_state to);

/* Closes it on a thread of `closer`, since that may free gigabytes, and clears the pointer. A
 * pointer that is NULL already is fine. */
void snapshot_release(snapshot **owned);

#endif

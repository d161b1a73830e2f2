/* The slots of trainers that died. Each is kept for a while for the next job on the same run, which
 * restores from it and then saves into it. Nothing rests on what a slot holds: that job checks
 * every chunk against the directory's hash. */
#ifndef CKPTD_DAEMON_MEMORY_SNAPSHOT_CACHE_H
#define CKPTD_DAEMON_MEMORY_SNAPSHOT_CACHE_H

#include "daemon/server.h"
#include "proto/message.h"

/* A slot, and where the table of its last save lies. */
typedef struct snapshot {
    int fd; /* owned; -1 for none */
    uint64_t size_bytes;
    uint64_t table_offset;
    uint64_t table_bytes;
    int64_t step;
} snapshot;

typedef struct spare {
    TAILQ_ENTRY(spare) link; /* oldest first */
    snapshot memory;
    uint64_t expires_ms;
    char key[MESSAGE_RUN_KEY_BYTES]; /* the client's name for the run's directory */
    char path[];
} spare;

/* Takes the snapshot, and leaves it empty. */
void snapshot_cache_keep(server *owner, const char *key, const char *path, snapshot *memory);

/* The run's spare slot, which the caller then owns; or none. */
snapshot snapshot_cache_take(server *owner, const char *key);

void snapshot_cache_free(server *owner, spare *old);

/* Frees the oldest. False if there is none. */
bool snapshot_cache_evict(server *owner);

/* Frees those whose time is up, and the oldest if the machine is short of memory. */
void snapshot_cache_review(server *owner);

/* Closes a snapshot away from the loop, since that may free gigabytes. */
void snapshot_cache_release(server *owner, snapshot *memory);

#endif

/* The snapshots of trainers that died, each kept for a while for the next job on the same run. */
#ifndef CKPTD_DAEMON_MEMORY_SNAPSHOT_CACHE_H
#define CKPTD_DAEMON_MEMORY_SNAPSHOT_CACHE_H

#include <sys/queue.h>

#include "daemon/memory/snapshot.h"
#include "proto/message.h"

typedef struct cache_entry {
    TAILQ_ENTRY(cache_entry) link;
    snapshot *kept; /* owned */
    uint64_t expires_ms;
    char key[MESSAGE_RUN_KEY_BYTES]; /* the client's name for the run's directory */
    char path[];
} cache_entry;

typedef struct snapshot_cache {
    uint64_t hold_ms;                                  /* 0 to keep nothing */
    TAILQ_HEAD(cache_entry_list, cache_entry) entries; /* oldest first; one for each key */
    size_t count;
    uint64_t size_bytes;
} snapshot_cache;

void snapshot_cache_init(snapshot_cache *self, uint64_t hold_ms);

/* Frees all, and keeps nothing from now on. */
void snapshot_cache_close(snapshot_cache *self);

/* Replaces what it has for `key` by *owned, which may be NULL, and clears that pointer. */
void snapshot_cache_put(snapshot_cache *self, const char *key, const char *path, snapshot **owned,
                        uint64_t now_ms);

/* The snapshot for `key`, handed back and now the caller's; or NULL. */
snapshot *snapshot_cache_take(snapshot_cache *self, const char *key);

/* Frees the snapshot for `key`, if there is one. */
void snapshot_cache_discard(snapshot_cache *self, const char *key);

/* Frees one for want of time or room, and logs that. */
void snapshot_cache_evict(snapshot_cache *self, cache_entry *entry);

/* Frees the oldest if its time is up, or if the machine is short of memory. */
void snapshot_cache_expire(snapshot_cache *self, uint64_t now_ms, bool memory_is_short);

#endif

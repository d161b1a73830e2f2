#include "daemon/memory/snapshot_cache.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "daemon/os/capacity.h"
#include "daemon/os/log.h"

void snapshot_cache_init(snapshot_cache *self, uint64_t hold_ms)
{
    *self = (snapshot_cache){.hold_ms = hold_ms};
    TAILQ_INIT(&self->entries);
}

void snapshot_cache_close(snapshot_cache *self)
{
    self->hold_ms = 0;
    while (!TAILQ_EMPTY(&self->entries)) {
        snapshot_cache_evict(self, TAILQ_FIRST(&self->entries));
    }
    assert(self->count == 0 && self->size_bytes == 0);
}

static snapshot *remove_entry(snapshot_cache *self, cache_entry *entry)
{
    snapshot *kept = entry->kept;
    TAILQ_REMOVE(&self->entries, entry, link);
    assert(TAILQ_FIRST(&self->entries) != entry); /* which the analyser cannot see for itself */
    self->count--;
    self->size_bytes -= kept->slot.size_bytes;
    free(entry);
    return kept;
}

static snapshot *remove_key(snapshot_cache *self, const char *key)
{
    cache_entry *each = NULL;
    TAILQ_FOREACH (each, &self->entries, link) {
        if (strcmp(each->key, key) == 0) {
            return remove_entry(self, each);
        }
    }
    return NULL;
}

void snapshot_cache_put(snapshot_cache *self, const char *key, const char *path, snapshot **owned,
                        uint64_t now_ms)
{
    snapshot_cache_discard(self, key);
    const size_t path_bytes = strlen(path) + 1;
    const bool wanted = *owned != NULL && key[0] != '\0' && self->hold_ms > 0;
    cache_entry *entry = wanted ? calloc(1, sizeof *entry + path_bytes) : NULL;
    if (entry == NULL) {
        snapshot_release(owned);
        return;
    }
    if (self->count == SERVER_MAX_SESSIONS) {
        snapshot_cache_evict(self, TAILQ_FIRST(&self->entries));
    }
    entry->kept = *owned;
    *owned = NULL;
    snapshot_move(entry->kept, SNAPSHOT_CACHED);
    entry->expires_ms = now_ms + self->hold_ms;
    snprintf(entry->key, sizeof entry->key, "%s", key);
    memcpy(entry->path, path, path_bytes);
    TAILQ_INSERT_TAIL(&self->entries, entry, link);
    self->count++;
    self->size_bytes += entry->kept->slot.size_bytes;
    log_line(LOG_LEVEL_INFO, "%s: keeping step %" PRId64 " in memory for a restart", path,
             entry->kept->slot.step);
}

snapshot *snapshot_cache_take(snapshot_cache *self, const char *key)
{
    snapshot *taken = remove_key(self, key);
    if (taken != NULL) {
        snapshot_move(taken, SNAPSHOT_HANDED_BACK);
    }
    return taken;
}

void snapshot_cache_discard(snapshot_cache *self, const char *key)
{
    snapshot *unwanted = remove_key(self, key);
    snapshot_release(&unwanted);
}

void snapshot_cache_evict(snapshot_cache *self, cache_entry *entry)
{
    log_line(LOG_LEVEL_INFO, "%s: freed the %s kept for a restart", entry->path,
             text_size(entry->kept->slot.size_bytes).text);
    snapshot *evicted = remove_entry(self, entry);
    snapshot_release(&evicted);
}

void snapshot_cache_expire(snapshot_cache *self, uint64_t now_ms, bool memory_is_short)
{
    cache_entry *oldest = TAILQ_FIRST(&self->entries);
    if (oldest != NULL && (now_ms >= oldest->expires_ms || memory_is_short)) {
        snapshot_cache_evict(self, oldest);
    }
}

#include "daemon/memory/snapshot_cache.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/machine.h"
#include "common/util/text.h"
#include "daemon/os/log.h"

typedef struct closing {
    pool_task task;
    int fd;
} closing;

static void run_close(pool_task *task, unsigned worker)
{
    (void)worker;
    closing *work = CONTAINER_OF(task, closing, task);
    close(work->fd);
    free(work);
}

void snapshot_cache_release(server *owner, snapshot *memory)
{
    if (memory->fd < 0) {
        return;
    }
    closing *work = malloc(sizeof *work);
    if (work == NULL) {
        close(memory->fd);
    } else {
        *work = (closing){.task.run = run_close, .fd = memory->fd};
        pool_submit(owner->shared.workers, &work->task);
    }
    memory->fd = -1;
}

static snapshot unlist(server *owner, spare *old)
{
    const snapshot memory = old->memory;
    TAILQ_REMOVE(&owner->spares, old, link);
    assert(TAILQ_FIRST(&owner->spares) != old); /* which the analyser cannot see for itself */
    owner->spare_count--;
    owner->spare_bytes -= memory.size_bytes;
    free(old);
    return memory;
}

snapshot snapshot_cache_take(server *owner, const char *key)
{
    spare *each = NULL;
    TAILQ_FOREACH (each, &owner->spares, link) {
        if (strcmp(each->key, key) == 0) {
            return unlist(owner, each);
        }
    }
    return (snapshot){.fd = -1};
}

void snapshot_cache_free(server *owner, spare *old)
{
    log_line(LOG_LEVEL_INFO, "%s: freed the %s kept for a restart", old->path,
             text_size(old->memory.size_bytes).text);
    snapshot memory = unlist(owner, old);
    snapshot_cache_release(owner, &memory);
}

bool snapshot_cache_evict(server *owner)
{
    spare *oldest = TAILQ_FIRST(&owner->spares);
    if (oldest == NULL) {
        return false;
    }
    snapshot_cache_free(owner, oldest);
    return true;
}

void snapshot_cache_keep(server *owner, const char *key, const char *path, snapshot *memory)
{
    snapshot older = snapshot_cache_take(owner, key);
    snapshot_cache_release(owner, &older);
    const size_t path_bytes = strlen(path) + 1;
    const bool wanted =
        memory->fd >= 0 && key[0] != '\0' && owner->config->hold_ms > 0 && !owner->draining;
    spare *fresh = wanted ? calloc(1, sizeof *fresh + path_bytes) : NULL;
    if (fresh == NULL) {
        snapshot_cache_release(owner, memory);
        return;
    }
    if (owner->spare_count == SERVER_MAX_RUNS) {
        snapshot_cache_evict(owner);
    }
    fresh->memory = *memory;
    memory->fd = -1;
    fresh->expires_ms = clock_ms() + owner->config->hold_ms;
    snprintf(fresh->key, sizeof fresh->key, "%s", key);
    memcpy(fresh->path, path, path_bytes);
    TAILQ_INSERT_TAIL(&owner->spares, fresh, link);
    owner->spare_count++;
    owner->spare_bytes += fresh->memory.size_bytes;
    log_line(LOG_LEVEL_INFO, "%s: keeping step %" PRId64 " in memory for a restart", path,
             fresh->memory.step);
}

void snapshot_cache_review(server *owner)
{
    const spare *oldest = TAILQ_FIRST(&owner->spares);
    /* A job that does not use ckptd cannot ask for memory, so the daemon has to notice. */
    if (oldest != NULL && (clock_ms() >= oldest->expires_ms ||
                           machine_available_bytes() < machine_memory_bytes() / 10)) {
        snapshot_cache_evict(owner);
    }
}

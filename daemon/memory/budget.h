/* The node's memory for slots. Shared memory runs out with the OOM killer rather than an error, so
 * clients ask before they allocate. */
#ifndef CKPTD_DAEMON_MEMORY_BUDGET_H
#define CKPTD_DAEMON_MEMORY_BUDGET_H

#include "daemon/memory/snapshot_cache.h"
#include "proto/requests.h"

/* What one session may have. Zeroed, it is nothing. Only the budget changes it. */
typedef struct reservation {
    uint64_t slot_bytes;
    uint64_t slots;
} reservation;

typedef struct budget {
    uint64_t limit_bytes;
    uint64_t granted_bytes; /* the sum of all reservations */
    snapshot_cache *cache;  /* which counts against the limit too, and gives way */
} budget;

/* Replaces *own: by the slots asked for, else by fewer, else by one small one for windows. */
void budget_grant(budget *self, reservation *own, const reserve_request *asked);

void budget_release(budget *self, reservation *own);

static inline uint64_t reservation_bytes(const reservation *own)
{
    return own->slot_bytes * own->slots;
}

#endif

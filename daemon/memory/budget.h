/* The node's memory for slots. Shared memory runs out with the OOM killer rather than an error, so
 * clients ask before they allocate. */
#ifndef CKPTD_DAEMON_MEMORY_BUDGET_H
#define CKPTD_DAEMON_MEMORY_BUDGET_H

#include "daemon/session/session.h"

typedef struct budget_request {
    uint64_t slot_bytes;
    uint64_t slots;
    uint64_t room_bytes; /* what the client's own cgroup, which is charged for slots, has left */
    uint64_t resident_bytes; /* what must lie in the slot throughout a save in windows */
    bool held;               /* the client has this memory already, so it is only counted */
} budget_request;

/* Replaces the run's grant: the slots asked for, else fewer, else one small one for windows. */
void budget_grant(run *asker, const budget_request *asked);

void budget_release(run *holder);

#endif

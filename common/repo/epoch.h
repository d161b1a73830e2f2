/* Epochs: one job at a time writes a run, and a stale daemon cannot overtake a restarted job. */
#ifndef CKPTD_REPO_EPOCH_H
#define CKPTD_REPO_EPOCH_H

#include "common/repo/catalog.h"

/* What a job needs to know of the run as it found it. */
typedef struct epoch_head {
    uint64_t new_lineage; /* for a job that continues none */
    bool found;           /* whether it has a member that can be read; the rest is of the newest */
    int64_t step;
    uint64_t lineage;
    uint64_t signature; /* of its tensors; 0 if its index cannot be read */
} epoch_head;

typedef struct epoch {
    uint64_t number;
    token writer;
    uint32_t ranks;
    /* The disk was full or read-only, so it has no folder yet, and live_fd is -1. */
    bool is_postponed;
    /* Held by rank 0's trainer alone, to refuse a second live job. */
    int run_lock_fd;
    /* Shared by all ranks and their daemons, so it is free once the trainers are dead and their
     * last saves done. */
    int live_fd;
    epoch_head head; /* after the older epochs were settled */
} epoch;

/* Settles the older epochs, as recovery_settle does, and begins the next. A run that has
 * checkpoints and cannot be written gives a warning and a postponed epoch. On failure there is
 * nothing to end. */
ckptd_code epoch_begin(const folder *run, uint32_t ranks, uint64_t timeout_ms,
                       const ckptd_hooks *hooks, epoch *begun, ckptd_error *error);

/* For a daemon: makes the folder of a postponed epoch, unless another of its daemons has. On
 * success *live_fd is closed, and replaced by the epoch's lock. */
ckptd_code epoch_make_postponed(const folder *run, uint64_t number, const token *writer,
                                uint32_t ranks, int *live_fd, ckptd_error *error);

/* What the other ranks need in order to join. */
uint64_t epoch_join_token(const epoch *begun);

/* Joins rank 0's epoch, waiting a while for it to be visible. On failure there is nothing to end.
 */
ckptd_code epoch_join(const folder *run, uint64_t join_token, uint32_t ranks, uint64_t timeout_ms,
                      const ckptd_hooks *hooks, epoch *joined, ckptd_error *error);

/* Lets the next job in while the descriptors stay open. No save may be under way. */
void epoch_yield(const folder *run, const epoch *begun);

/* Lets the next job in. `finished` says that no save is under way, so that job need not wait for
 * the daemon. The epoch's folder stays, to keep its number from being used again. */
void epoch_end(const folder *run, epoch *begun, bool finished);

#endif

/* What a handle's earlier restores and saves mean for its next save. It is the caller's thread's,
 * and needs no lock. */
#ifndef CKPTD_LIB_SESSION_SAVE_HISTORY_H
#define CKPTD_LIB_SESSION_SAVE_HISTORY_H

#include "client/lib/base/config.h"
#include "common/repo/epoch.h"

/* Zeroed, nothing has happened. */
typedef struct save_history {
    uint64_t lineage;      /* 0 until a restore or the first save settles it */
    uint64_t damaged_from; /* these three are as in retention_policy */
    uint64_t damaged_to;
    uint64_t damaged_sequence;
    ARRAY(int64_t) called_steps; /* with several ranks */
    bool warned_of_metric;
    bool warned_of_memory_only;
} save_history;

/* Counts a call of save by one of several ranks. *repeat is how many had that step before. */
ckptd_code save_history_count_call(save_history *self, int64_t step, uint64_t *repeat,
                                   ckptd_error *error);

/* The lineage of a save of those tensors. `head` is the run as it was when it was opened. */
uint64_t save_history_lineage_for(const save_history *self, const epoch_head *head, int64_t step,
                                  uint64_t signature);

/* The lineage that a removal is about. */
uint64_t save_history_lineage_so_far(const save_history *self, const epoch_head *head);

/* The options' policy, with the commits that a restore passed over. */
retention_policy save_history_retention(const save_history *self, const handle_config *config);

void save_history_free(save_history *self);

#endif

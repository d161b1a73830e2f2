#include "client/lib/session/save_history.h"

#include <stdlib.h>

ckptd_code save_history_count_call(save_history *self, int64_t step, uint64_t *repeat,
                                   ckptd_error *error)
{
    *repeat = 0;
    for (size_t i = 0; i < self->called_steps.count; i++) {
        *repeat += self->called_steps.items[i] == step;
    }
    return array_push(&self->called_steps, step) ? CKPTD_OK : error_no_memory(error);
}

/* A job that restored nothing has probably been launched afresh by mistake, unless it saves the
 * same model at a higher step. Its saves must not push the earlier job's out. */
uint64_t save_history_lineage_for(const save_history *self, const epoch_head *head, int64_t step,
                                  uint64_t signature)
{
    if (self->lineage != 0) {
        return self->lineage;
    }
    if (head->found && step > head->step && signature == head->signature) {
        return head->lineage;
    }
    return head->new_lineage;
}

uint64_t save_history_lineage_so_far(const save_history *self, const epoch_head *head)
{
    return self->lineage != 0 ? self->lineage : head->lineage;
}

retention_policy save_history_retention(const save_history *self, const handle_config *config)
{
    retention_policy policy = config->retention;
    policy.damaged_from = self->damaged_from;
    policy.damaged_to = self->damaged_to;
    policy.damaged_sequence = self->damaged_sequence;
    return policy;
}

void save_history_free(save_history *self)
{
    free(self->called_steps.items);
}

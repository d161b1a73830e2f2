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

/* A job that restored nothing, and saves a step that the run has passed already, has probably been
 * launched afresh by mistake. Its saves must not push the earlier job's out. */
uint64_t save_history_lineage_for(const save_history *self, const catalog_head *head, int64_t step)
{
    if (self->lineage != 0) {
        return self->lineage;
    }
    return head->found && step > head->item.step ? head->lineage : head->next_commit;
}

retention_policy save_history_retention(const save_history *self, const handle_config *config)
{
    retention_policy policy = config->retention;
    policy.damaged_from = self->damaged_from;
    policy.damaged_to = self->damaged_to;
    return policy;
}

void save_history_free(save_history *self)
{
    free(self->called_steps.items);
}

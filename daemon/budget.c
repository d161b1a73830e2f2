#include "daemon/budget.h"

#include "proto/base/text.h"

ckptd_code budget_grant(run *asker, const budget_request *asked, ckptd_error *error)
{
    const uint64_t slot_bytes = asked->slot_bytes;
    uint64_t slots = asked->slots;
    server *owner = asker->owner;
    const uint64_t budget_bytes = owner->config->memory_bytes;
    const uint64_t others_bytes = owner->granted_bytes - asker->slot_bytes * asker->slots;
    const uint64_t free_bytes = budget_bytes - size_min(others_bytes, budget_bytes);
    if (!asked->held && slot_bytes > MESSAGE_FREE_SLOT_BYTES) {
        slots = size_min(slots, size_min(free_bytes, asked->room_bytes) / slot_bytes);
    }
    if (slots == 0 && slot_bytes <= free_bytes) {
        return error_set(error, CKPTD_ERR_NO_MEMORY,
                         "the state needs a slot of %s, and this job can spare only %s",
                         text_size(slot_bytes).text, text_size(asked->room_bytes).text);
    }
    if (slots == 0) {
        return error_set(error, CKPTD_ERR_NO_MEMORY,
                         "the state needs a slot of %s, and %s of the daemon's budget of %s is "
                         "free: start the daemon with a larger --memory or $CKPTD_MEMORY",
                         text_size(slot_bytes).text, text_size(free_bytes).text,
                         text_size(budget_bytes).text);
    }
    asker->slot_bytes = slot_bytes;
    asker->slots = slots;
    owner->granted_bytes = others_bytes + slot_bytes * slots;
    return CKPTD_OK;
}

void budget_release(run *holder)
{
    holder->owner->granted_bytes -= holder->slot_bytes * holder->slots;
    holder->slots = 0;
}

#include "daemon/budget.h"

#include "proto/base/pages.h"

/* A larger ring does not make the disk any faster. */
#define MAX_RING_BYTES (256 * MIB)

static void set_grant(run *holder, uint64_t slot_bytes, uint64_t slots)
{
    server *owner = holder->owner;
    owner->granted_bytes += slot_bytes * slots - holder->slot_bytes * holder->slots;
    holder->slot_bytes = slot_bytes;
    holder->slots = slots;
}

/* What the run may have in all. A live job's needs come before a dead one's restart. */
static uint64_t find_room(const run *asker, const budget_request *asked)
{
    server *owner = asker->owner;
    const uint64_t budget_bytes = owner->config->memory_bytes;
    const uint64_t others_bytes = owner->granted_bytes - asker->slot_bytes * asker->slots;
    for (uint64_t freed_bytes = 0;;) {
        const uint64_t free_bytes =
            size_min(budget_bytes - size_min(others_bytes + owner->spare_bytes, budget_bytes),
                     asked->room_bytes + freed_bytes);
        if (free_bytes >= asked->slot_bytes * asked->slots || owner->spare_count == 0) {
            return free_bytes;
        }
        freed_bytes += spare_evict(owner);
    }
}

/* It leaves half of what is free to others, and keeps its size from one save to the next. */
static uint64_t window_slot_bytes(const run *asker, const budget_request *asked,
                                  uint64_t free_bytes)
{
    const uint64_t resident_bytes = size_round_up(asked->resident_bytes, HUGE_PAGE_BYTES);
    const uint64_t least_bytes = resident_bytes + MESSAGE_MIN_RING_BYTES;
    if (asker->slots == 1 && asker->slot_bytes >= least_bytes &&
        asker->slot_bytes <= resident_bytes + MAX_RING_BYTES) {
        return asker->slot_bytes;
    }
    const uint64_t share_bytes = free_bytes / 2 / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    return size_min(size_max(share_bytes, least_bytes), resident_bytes + MAX_RING_BYTES);
}

void budget_grant(run *asker, const budget_request *asked)
{
    const uint64_t free_bytes = find_room(asker, asked);
    uint64_t slots = asked->slots;
    if (!asked->held && asked->slot_bytes > MESSAGE_FREE_SLOT_BYTES) {
        const uint64_t own = asked->slot_bytes == asker->slot_bytes ? asker->slots : 0;
        slots = size_min(slots, size_max(own, free_bytes / asked->slot_bytes));
    }
    if (slots > 0) {
        set_grant(asker, asked->slot_bytes, slots);
    } else {
        set_grant(asker, size_min(asked->slot_bytes, window_slot_bytes(asker, asked, free_bytes)),
                  1);
    }
}

void budget_release(run *holder)
{
    set_grant(holder, 0, 0);
}

#include "daemon/memory/budget.h"

#include "common/util/pages.h"

/* A larger ring does not make the disk any faster. */
#define MAX_RING_BYTES (256 * MIB)

static void set_grant(run *holder, uint64_t slot_bytes, uint64_t slots)
{
    server *owner = holder->owner;
    owner->granted_bytes += slot_bytes * slots - holder->slot_bytes * holder->slots;
    holder->slot_bytes = slot_bytes;
    holder->slots = slots;
}

/* What the run may have in all, if slots of `evicted_bytes` that are kept for restarts go. */
static uint64_t room_after(const run *asker, const budget_request *asked, uint64_t evicted_bytes)
{
    const server *owner = asker->owner;
    const uint64_t budget_bytes = owner->config->memory_bytes;
    const uint64_t used_bytes = owner->granted_bytes - asker->slot_bytes * asker->slots +
                                owner->spare_bytes - evicted_bytes;
    return size_min(budget_bytes - size_min(used_bytes, budget_bytes),
                    asked->room_bytes + evicted_bytes);
}

/* A live job's needs come before a dead one's restart. But a kept slot goes only if the grant does
 * not fit beside it, and the newer ones are the first to stay. */
static void make_room(const run *asker, const budget_request *asked, uint64_t grant_bytes)
{
    server *owner = asker->owner;
    uint64_t evicted_bytes = owner->spare_bytes;
    const uint64_t needed_bytes = size_min(grant_bytes, room_after(asker, asked, evicted_bytes));
    spare *evicted[SERVER_MAX_RUNS];
    size_t count = 0;
    for (spare *each = TAILQ_LAST(&owner->spares, spare_list); each != NULL;
         each = TAILQ_PREV(each, spare_list, link)) {
        if (room_after(asker, asked, evicted_bytes - each->memory.size_bytes) >= needed_bytes) {
            evicted_bytes -= each->memory.size_bytes;
        } else {
            evicted[count++] = each;
        }
    }
    while (count > 0) {
        snapshot_cache_free(owner, evicted[--count]);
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
    uint64_t slot_bytes = asked->slot_bytes;
    uint64_t slots = asked->slots;
    if (!asked->held && slot_bytes > MESSAGE_FREE_SLOT_BYTES) {
        const uint64_t own = slot_bytes == asker->slot_bytes ? asker->slots : 0;
        const uint64_t most_bytes = room_after(asker, asked, asker->owner->spare_bytes);
        slots = size_min(slots, size_max(own, most_bytes / slot_bytes));
    }
    if (slots == 0) {
        slot_bytes =
            size_min(slot_bytes, window_slot_bytes(asker, asked, room_after(asker, asked, 0)));
        slots = 1;
    }
    make_room(asker, asked, slot_bytes * slots);
    set_grant(asker, slot_bytes, slots);
}

void budget_release(run *holder)
{
    set_grant(holder, 0, 0);
}

#include "daemon/memory/budget.h"

#include <assert.h>

#include "common/util/pages.h"
#include "daemon/os/capacity.h"

/* A larger ring does not make the disk any faster. */
#define MAX_RING_BYTES (256 * MIB)

static void replace(budget *self, reservation *own, reservation granted)
{
    assert(self->granted_bytes >= reservation_bytes(own));
    self->granted_bytes += reservation_bytes(&granted) - reservation_bytes(own);
    *own = granted;
}

/* What the asker may have in all, if cached snapshots of `evicted_bytes` go. */
static uint64_t room_after(const budget *self, const reservation *own, const reserve_request *asked,
                           uint64_t evicted_bytes)
{
    assert(evicted_bytes <= self->cache->size_bytes);
    const uint64_t used_bytes =
        self->granted_bytes - reservation_bytes(own) + self->cache->size_bytes - evicted_bytes;
    return size_min(self->limit_bytes - size_min(used_bytes, self->limit_bytes),
                    asked->room_bytes + evicted_bytes);
}

/* A live job's needs come before a dead one's restart. But a snapshot goes only if the grant does
 * not fit beside it, and the newer ones are the first to stay. */
static void make_room(budget *self, const reservation *own, const reserve_request *asked,
                      uint64_t grant_bytes)
{
    uint64_t evicted_bytes = self->cache->size_bytes;
    const uint64_t needed_bytes =
        size_min(grant_bytes, room_after(self, own, asked, evicted_bytes));
    cache_entry *evicted[SERVER_MAX_SESSIONS];
    size_t count = 0;
    for (cache_entry *each = TAILQ_LAST(&self->cache->entries, cache_entry_list); each != NULL;
         each = TAILQ_PREV(each, cache_entry_list, link)) {
        const uint64_t size_bytes = each->kept->slot.size_bytes;
        if (room_after(self, own, asked, evicted_bytes - size_bytes) >= needed_bytes) {
            evicted_bytes -= size_bytes;
        } else {
            assert(count < COUNT_OF(evicted));
            evicted[count++] = each;
        }
    }
    while (count > 0) {
        snapshot_cache_evict(self->cache, evicted[--count]);
    }
}

/* It leaves half of what is free to others, and keeps its size from one save to the next. */
static uint64_t window_slot_bytes(const reservation *own, const reserve_request *asked,
                                  uint64_t free_bytes)
{
    const uint64_t resident_bytes = size_round_up(asked->resident_bytes, HUGE_PAGE_BYTES);
    const uint64_t least_bytes = resident_bytes + MESSAGE_MIN_RING_BYTES;
    const uint64_t most_bytes = resident_bytes + MAX_RING_BYTES;
    if (own->slots == 1 && own->slot_bytes >= least_bytes && own->slot_bytes <= most_bytes) {
        return own->slot_bytes;
    }
    const uint64_t share_bytes = free_bytes / 2 / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    return size_min(size_max(share_bytes, least_bytes), most_bytes);
}

void budget_grant(budget *self, reservation *own, const reserve_request *asked)
{
    reservation granted = {asked->slot_bytes, asked->slots};
    if (!asked->held && granted.slot_bytes > MESSAGE_FREE_SLOT_BYTES) {
        const uint64_t has = granted.slot_bytes == own->slot_bytes ? own->slots : 0;
        const uint64_t most_bytes = room_after(self, own, asked, self->cache->size_bytes);
        granted.slots = size_min(granted.slots, size_max(has, most_bytes / granted.slot_bytes));
    }
    if (granted.slots == 0) {
        const uint64_t ring_bytes = window_slot_bytes(own, asked, room_after(self, own, asked, 0));
        granted = (reservation){size_min(granted.slot_bytes, ring_bytes), 1};
    }
    make_room(self, own, asked, reservation_bytes(&granted));
    replace(self, own, granted);
}

void budget_release(budget *self, reservation *own)
{
    replace(self, own, (reservation){0});
}

#include "daemon/pipeline/heartbeat.h"

#include "common/util/clock.h"

void heartbeat_send(heartbeat *alive)
{
    atomic_fetch_add(alive->count, 1);
    const uint64_t now_ms = clock_ms();
    uint64_t touched_ms = atomic_load(&alive->touched_ms);
    if (now_ms >= touched_ms + HEARTBEAT_INTERVAL_MS &&
        atomic_compare_exchange_strong(&alive->touched_ms, &touched_ms, now_ms)) {
        file_touch(alive->to_touch);
    }
}

#include "daemon/pipeline/rate_limit.h"

#include "common/util/clock.h"
#include "common/util/size.h"

enum { BEAT_MS = 100 };

void heartbeat_send(pulse *life)
{
    atomic_fetch_add(life->beats, 1);
    const uint64_t now_ms = clock_ms();
    uint64_t touched_ms = atomic_load(&life->touched_ms);
    if (now_ms >= touched_ms + BEAT_MS &&
        atomic_compare_exchange_strong(&life->touched_ms, &touched_ms, now_ms)) {
        file_touch(life->witness);
    }
}

void rate_limit_await(pace *limit, uint64_t size_bytes, pulse *life)
{
    if (limit->bytes_per_s == 0) {
        return;
    }
    const uint64_t cost_ns = size_div_up(size_bytes * NS_PER_S, limit->bytes_per_s);
    uint64_t free_ns = atomic_load(&limit->free_ns);
    uint64_t due_ns = 0;
    do {
        due_ns = size_max(free_ns, clock_ns()) + cost_ns;
    } while (!atomic_compare_exchange_weak(&limit->free_ns, &free_ns, due_ns));
    for (uint64_t now_ns; (now_ns = clock_ns()) < due_ns; heartbeat_send(life)) {
        const struct timespec nap = clock_timespec(size_min(due_ns - now_ns, BEAT_MS * NS_PER_MS));
        nanosleep(&nap, NULL);
    }
}

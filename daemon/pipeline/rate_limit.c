#include "daemon/pipeline/rate_limit.h"

#include "common/util/clock.h"
#include "common/util/size.h"

void rate_limit_await(rate_limit *limit, uint64_t size_bytes, heartbeat *alive)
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
    for (uint64_t now_ns; (now_ns = clock_ns()) < due_ns; heartbeat_send(alive)) {
        const struct timespec nap =
            clock_timespec(size_min(due_ns - now_ns, HEARTBEAT_INTERVAL_MS * NS_PER_MS));
        nanosleep(&nap, NULL);
    }
}

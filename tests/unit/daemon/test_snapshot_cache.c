/* The daemon's side of a slot's life, and the cache that keeps it for a restart. */
#include <signal.h>
#include <stdio.h>

#include "daemon/memory/snapshot_cache.h"
#include "daemon/os/capacity.h"
#include "tests/unit/daemon/support.h"

enum { HOLD_MS = 1000 };

static pool *closer;
static snapshot_cache cache;

static void begin(void)
{
    cr_redirect_stderr();
    MUST(pool_create("closer", 1, false, &closer, &test_error));
    snapshot_cache_init(&cache, HOLD_MS);
}

static void end(void)
{
    snapshot_cache_close(&cache);
    pool_free(closer);
}

TestSuite(snapshot_cache, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void await_closer(void)
{
    pool_free(closer);
    closer = NULL;
}

/* Returns the slot's descriptor. */
static int put(const char *key, uint64_t size_bytes, uint64_t now_ms)
{
    snapshot *owned = example_snapshot(size_bytes, closer);
    const int fd = owned->slot.fd;
    snapshot_cache_put(&cache, key, "run", &owned, now_ms);
    cr_assert_null(owned);
    return fd;
}

Test(snapshot_cache, a_slot_passes_from_one_dead_trainer_to_the_next)
{
    const int fd = put("a", 100, 0);
    cr_assert_eq(TAILQ_FIRST(&cache.entries)->kept->state, SNAPSHOT_CACHED);
    cr_assert_null(snapshot_cache_take(&cache, "b"));

    snapshot *taken = snapshot_cache_take(&cache, "a");
    cr_assert_eq(taken->state, SNAPSHOT_HANDED_BACK);
    cr_assert_eq(taken->slot.fd, fd);
    cr_assert_eq(cache.size_bytes, 0);

    snapshot_cache_put(&cache, "a", "run", &taken, 0);
    cr_assert_eq(cache.size_bytes, 100);
    snapshot_cache_discard(&cache, "a");
    await_closer();
    cr_assert_not(fd_is_open(fd));
}

Test(snapshot_cache, a_slot_that_was_never_cached_cannot_be_handed_back, .signal = SIGABRT)
{
    snapshot_move(example_snapshot(100, closer), SNAPSHOT_HANDED_BACK);
}

Test(snapshot_cache, a_key_has_one_snapshot)
{
    const int older_fd = put("a", 100, 0);
    const int newer_fd = put("a", 200, 0);
    cr_assert_eq(cache.count, 1);
    cr_assert_eq(TAILQ_FIRST(&cache.entries)->kept->slot.fd, newer_fd);
    snapshot *none = NULL;
    snapshot_cache_put(&cache, "a", "run", &none, 0);
    cr_assert_eq(cache.count, 0);
    await_closer();
    cr_assert_not(fd_is_open(older_fd));
}

Test(snapshot_cache, keeps_nothing_without_a_key_or_once_closed)
{
    put("", 100, 0);
    cr_assert_eq(cache.count, 0);
    snapshot_cache_close(&cache);
    put("a", 100, 0);
    cr_assert_eq(cache.count, 0);
}

Test(snapshot_cache, the_oldest_goes_when_its_time_is_up_or_memory_is_short)
{
    put("a", 100, 0);
    put("b", 200, 500);
    snapshot_cache_expire(&cache, HOLD_MS - 1, false);
    cr_assert_eq(cache.size_bytes, 300);
    snapshot_cache_expire(&cache, HOLD_MS, false);
    cr_assert_eq(cache.size_bytes, 200);
    snapshot_cache_expire(&cache, HOLD_MS, true);
    cr_assert_eq(cache.size_bytes, 0);
}

Test(snapshot_cache, holds_a_bounded_number)
{
    for (int i = 0; i <= SERVER_MAX_SESSIONS; i++) {
        char key[16];
        snprintf(key, sizeof key, "%d", i);
        put(key, 1, 0);
    }
    cr_assert_eq(cache.count, SERVER_MAX_SESSIONS);
    cr_assert_str_eq(TAILQ_FIRST(&cache.entries)->key, "1");
}

#include "daemon/memory/budget.h"
#include "tests/unit/daemon/support.h"

static pool *closer;
static snapshot_cache cache;
static budget memory;
static reservation first;
static reservation second;

static void begin(void)
{
    cr_redirect_stderr();
    MUST(pool_create("closer", 1, false, &closer, &test_error));
    snapshot_cache_init(&cache, 1000);
    memory = (budget){.limit_bytes = 1000 * MIB, .cache = &cache};
}

static void end(void)
{
    snapshot_cache_close(&cache);
    pool_free(closer);
}

TestSuite(budget, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void ask(reservation *own, uint64_t slot_mib, uint64_t slots)
{
    const reserve_request asked = {slot_mib * MIB, slots, .room_bytes = COUNT_LIMIT};
    budget_grant(&memory, own, &asked);
}

static void expect_grant(const reservation *own, uint64_t slot_mib, uint64_t slots)
{
    cr_assert_eq(own->slot_bytes, slot_mib * MIB);
    cr_assert_eq(own->slots, slots);
    cr_assert_eq(memory.granted_bytes, reservation_bytes(&first) + reservation_bytes(&second));
}

static void cache_snapshot(const char *key, uint64_t size_mib)
{
    snapshot *kept = example_snapshot(size_mib * MIB, closer);
    snapshot_cache_put(&cache, key, "run", &kept, 0);
}

Test(budget, a_grant_replaces_the_last_one)
{
    ask(&first, 300, 3);
    expect_grant(&first, 300, 3);
    ask(&first, 500, 2);
    expect_grant(&first, 500, 2);
    budget_release(&memory, &first);
    expect_grant(&first, 0, 0);
}

Test(budget, gives_fewer_slots_when_it_is_short)
{
    ask(&first, 300, 2);
    ask(&second, 300, 2);
    expect_grant(&second, 300, 1);
}

Test(budget, the_clients_own_room_limits_it_too)
{
    budget_grant(&memory, &first, &(reserve_request){100 * MIB, 3, .room_bytes = 250 * MIB});
    expect_grant(&first, 100, 2);
}

Test(budget, a_slot_for_windows_takes_half_of_the_rest_and_keeps_its_size)
{
    ask(&first, 400, 2);
    ask(&second, 5000, 2);
    expect_grant(&second, 100, 1);
    budget_release(&memory, &first);
    ask(&second, 5000, 2);
    expect_grant(&second, 100, 1);
}

Test(budget, small_slots_and_memory_that_is_held_are_granted_past_the_limit)
{
    ask(&first, 500, 2);
    ask(&second, MESSAGE_FREE_SLOT_BYTES / MIB, 3);
    expect_grant(&second, MESSAGE_FREE_SLOT_BYTES / MIB, 3);
    budget_grant(&memory, &second, &(reserve_request){700 * MIB, 2, .held = true});
    expect_grant(&second, 700, 2);
}

Test(budget, evicts_only_what_it_must_and_the_oldest_first)
{
    cache_snapshot("old", 300);
    cache_snapshot("new", 300);
    ask(&first, 200, 2);
    cr_assert_eq(cache.count, 2);
    ask(&second, 150, 2);
    expect_grant(&second, 150, 2);
    cr_assert_eq(cache.count, 1);
    cr_assert_str_eq(TAILQ_FIRST(&cache.entries)->key, "new");
}

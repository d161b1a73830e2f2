/* A slot's life cycle, the reservation, and the pool with the test in the daemon's place. */
#include <unistd.h>

#include "client/lib/slots/slot_pool.h"
#include "common/util/forkguard.h"
#include "tests/unit/client/fixture.h"

static const slot_request small = {.size_bytes = KIB, .slots = 2};
static const slot_request large = {.size_bytes = 16 * MIB, .slots = 2};
static ckptd_error error;

Test(slot, is_free_once_its_last_user_has_released_it)
{
    slot shared = {.state = SLOT_BUSY, .users = 1};
    slot_retain(&shared);
    slot_release(&shared);
    cr_assert_eq(shared.state, SLOT_BUSY);
    slot_release(&shared);
    cr_assert_eq(shared.state, SLOT_FREE);
}

Test(slot, a_tainted_one_is_spent_by_its_release)
{
    slot used = {.state = SLOT_BUSY, .users = 1};
    slot_taint(&used);
    slot_taint(&used);
    slot_release(&used);
    cr_assert_eq(used.state, SLOT_SPENT);
}

Test(slot, a_spent_one_cannot_be_used_again, ABORTS)
{
    slot_move(&(slot){.state = SLOT_SPENT}, SLOT_BUSY);
}

Test(slot, a_busy_one_cannot_be_freed_by_the_pool, ABORTS)
{
    slot_move(&(slot){.state = SLOT_BUSY}, SLOT_PREPARING);
}

Test(slot, an_inherited_one_cannot_be_used_before_it_is_mapped, ABORTS)
{
    slot_move(&(slot){.state = SLOT_INHERITED}, SLOT_BUSY);
}

Test(reservation, small_slots_need_no_daemon)
{
    reservation memory = {0};
    reservation_ask(&memory, &small);
    cr_assert_not(reservation_is_awaited(&memory));
    cr_assert(reservation_fits(&memory, &small));
    cr_assert_not(reservation_is_worth_asking(&memory, &small));
}

Test(reservation, asks_again_for_a_second_slot_that_was_refused)
{
    reservation memory = {0};
    reservation_ask(&memory, &large);
    cr_assert(reservation_is_awaited(&memory));
    cr_assert_gt(memory.asked.size_bytes, large.size_bytes, "there is no room to grow");
    cr_assert_not(reservation_is_worth_asking(&memory, &large));
    reservation_grant(&memory, memory.requests, memory.asked.size_bytes, 1);
    cr_assert(reservation_is_worth_asking(&memory, &large));
    cr_assert_not(reservation_is_for_windows(&memory));
}

Test(reservation, a_grant_below_the_state_is_for_windows)
{
    reservation memory = {0};
    reservation_ask(&memory, &large);
    reservation_grant(&memory, memory.requests, 10 * MIB, 1);
    cr_assert(reservation_is_for_windows(&memory));
}

static slot_pool pool;
static bool refuses_memory;

static void answer_request(void *context)
{
    (void)context;
    if (refuses_memory) {
        slot_pool_refuse(&pool, &(ckptd_error){CKPTD_ERR_DAEMON, "no daemon"});
    } else if (reservation_is_awaited(&pool.memory)) {
        slot_pool_grant(&pool, pool.memory.requests, pool.memory.asked.size_bytes, 1);
    }
}

static void start_pool(void)
{
    fixture_init_sync();
    slot_pool_init(&pool, &test_sync, answer_request, NULL);
    cr_assert_eq(slot_pool_start(&pool, &error), CKPTD_OK);
    sync_lock(&test_sync);
}

static void stop_pool(void)
{
    sync_unlock(&test_sync);
    fixture_stop_threads();
    library_thread_join(&pool.thread);
    slot_pool_free(&pool);
    sync_free(&test_sync);
}

TestSuite(slot_pool, .init = start_pool, .fini = stop_pool);

static void prepare(const slot_request *wanted)
{
    cr_assert_eq(slot_pool_prepare(&pool, wanted, SLOT_POOL_NO_DEVICE, &error), CKPTD_OK, "%s",
                 error.message);
}

static slot *take(void)
{
    slot *taken = slot_pool_take(&pool);
    if (taken == NULL) {
        abort();
    }
    return taken;
}

Test(slot_pool, overwrites_the_oldest_save_first)
{
    prepare(&small);
    slot *first = take();
    slot *second = take();
    cr_assert_null(slot_pool_take(&pool));
    cr_assert(slot_pool_is_exhausted(&pool));
    slot_pool_mark_newest(&pool, second);
    slot_pool_mark_newest(&pool, first);
    slot_release(first);
    slot_release(second);
    cr_assert_eq(take(), second);
}

Test(slot_pool, replaces_a_tainted_slot)
{
    prepare(&(slot_request){.size_bytes = KIB, .slots = 1});
    slot *used = take();
    used->bytes[1] = 1;
    slot_taint(used);
    slot_release(used);
    cr_assert_null(slot_pool_take(&pool));
    sync_notify(&test_sync);
    AWAIT(used->state == SLOT_FREE);
    cr_assert_eq(used->bytes[1], 0);
}

Test(slot_pool, replaces_slots_that_the_state_has_outgrown)
{
    prepare(&small);
    prepare(&large);
    cr_assert_geq(take()->size_bytes, large.size_bytes);
    cr_assert_null(slot_pool_take(&pool));
    cr_assert(fixture_was_warned("memory for only one slot"));
}

Test(slot_pool, a_refusal_fails_only_the_state_that_does_not_fit)
{
    prepare(&small);
    refuses_memory = true;
    cr_assert_eq(slot_pool_prepare(&pool, &large, SLOT_POOL_NO_DEVICE, &error), CKPTD_ERR_DAEMON);
    prepare(&small);
}

Test(slot_pool, lends_an_inherited_slot_until_a_save_takes_it)
{
    slot dead = {0};
    cr_assert_eq(slot_create(&dead, 2 * MIB, &error), CKPTD_OK);
    dead.bytes[0] = 42;
    forkguard_begin();
    const int fd = forkguard_end(dup(dead.fd));
    slot_destroy(&dead);
    slot_pool_inherit(&pool, fd, &(slot_contents){.step = 7, .table_bytes = 1});
    cr_assert_null(slot_pool_find_inherited(&pool, 6));
    cr_assert_not_null(slot_pool_find_inherited(&pool, 7));

    prepare(&(slot_request){.size_bytes = KIB, .slots = 1});
    slot *used = take();
    cr_assert_eq(used->bytes[0], 42);
    slot_release(used);
    cr_assert_null(slot_pool_find_inherited(&pool, 7));
}

/* A save reserves memory, takes a slot that is ready, and releases it with the outcome. Meanwhile
 * the pool's thread compares the slots with what is reserved and wanted, and does one task at a
 * time, without the lock: it frees a slot that is spent or of the wrong size, maps an inherited
 * one, pins one, or makes one.
 *
 * When something fails:
 * - A slot cannot be made. If there is another, the job goes on with fewer, and is warned.
 *   Otherwise whoever waits gets the error, and the next save tries again.
 * - A slot cannot be pinned. It is used unpinned, and the job is warned.
 * - No daemon grants memory. Only a save that outgrew its slots fails. */
#include "client/lib/slots/slot_pool.h"

#include <assert.h>
#include <stdatomic.h>

#include "common/util/forkguard.h"
#include "common/util/machine.h"
#include "common/util/text.h"
#include "common/util/thread.h"

#define WARM_PIECE_BYTES (32 * MIB)

/* What a slot needs next, from the least urgent to the most. */
typedef enum slot_task { TASK_NONE, TASK_MAKE, TASK_PIN, TASK_POPULATE, TASK_DESTROY } slot_task;

static unsigned count_in(const slot_pool *pool, slot_state state)
{
    unsigned count = 0;
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        count += pool->slots[i].state == state;
    }
    return count;
}

static unsigned count_existing(const slot_pool *pool)
{
    return MESSAGE_MAX_SLOTS - count_in(pool, SLOT_ABSENT);
}

static unsigned count_busy(const slot_pool *pool)
{
    return count_in(pool, SLOT_BUSY) + count_in(pool, SLOT_TAINTED);
}

static slot_task task_for(const slot_pool *pool, const slot *each)
{
    switch (each->state) {
    case SLOT_ABSENT:
        if (count_existing(pool) < size_min(pool->wanted_slots, pool->memory.slots)) {
            return TASK_MAKE;
        }
        break;
    case SLOT_INHERITED:
        if (each->size_bytes != pool->memory.slot_bytes) {
            return TASK_DESTROY;
        }
        /* It is left alone until it is wanted, so as not to slow the restore from it. */
        if (pool->wanted_slots > 0) {
            return TASK_POPULATE;
        }
        break;
    case SLOT_FREE:
        if (each->size_bytes != pool->memory.slot_bytes) {
            return TASK_DESTROY;
        }
        if (pool->pin_device != SLOT_POOL_NO_DEVICE && !each->pin_tried) {
            return TASK_PIN;
        }
        break;
    case SLOT_SPENT:
        return TASK_DESTROY;
    case SLOT_PREPARING:
    case SLOT_BUSY:
    case SLOT_TAINTED:
        break;
    }
    return TASK_NONE;
}

/* Of the slots that need `task`, the one with the oldest save; or NULL. */
static slot *find_needing(slot_pool *pool, slot_task task)
{
    slot *found = NULL;
    for (slot *each = pool->slots; each < pool->slots + MESSAGE_MAX_SLOTS; each++) {
        if (task_for(pool, each) != task || (task == TASK_NONE && each->state != SLOT_FREE)) {
            continue;
        }
        if (found == NULL || (task != TASK_MAKE && each->contents.age < found->contents.age)) {
            found = each;
        }
    }
    return found;
}

static slot_task most_urgent_task(const slot_pool *pool)
{
    slot_task most = TASK_NONE;
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        most = (slot_task)size_max(most, task_for(pool, &pool->slots[i]));
    }
    return most;
}

/* ---- The pool's thread ---- */

/* Without the lock: keeps waits from timing out. False once the handle is being closed. */
static bool note_progress(void *argument)
{
    handle_sync *sync = argument;
    sync_lock(sync);
    sync_note_progress(sync);
    const bool goes_on = !sync->stopping;
    sync_unlock(sync);
    return goes_on;
}

typedef void page_toucher(const slot *target, uint64_t offset, uint64_t size_bytes);

typedef struct touch_work {
    handle_sync *sync;
    const slot *target;
    page_toucher *touch;
    _Atomic uint64_t next_offset;
} touch_work;

static void touch_pieces(void *argument, unsigned member)
{
    (void)member;
    touch_work *work = argument;
    const uint64_t size_bytes = work->target->size_bytes;
    do {
        const uint64_t offset = atomic_fetch_add(&work->next_offset, WARM_PIECE_BYTES);
        if (offset >= size_bytes) {
            return;
        }
        work->touch(work->target, offset, size_min(WARM_PIECE_BYTES, size_bytes - offset));
    } while (note_progress(work->sync));
}

/* Without the lock. */
static void touch_all(handle_sync *sync, const slot *target, page_toucher *touch)
{
    touch_work work = {sync, target, touch, 0};
    const uint64_t pieces = size_div_up(target->size_bytes, WARM_PIECE_BYTES);
    thread_team((unsigned)size_min(sync->config->copy_threads, pieces), touch_pieces, &work);
}

static void make(slot_pool *pool, slot *target)
{
    const uint64_t size_bytes = pool->memory.slot_bytes;
    sync_unlock(pool->sync);
    ckptd_error error;
    const ckptd_code code = slot_create(target, size_bytes, &error);
    if (code == CKPTD_OK) {
        touch_all(pool->sync, target, slot_warm);
    }
    sync_lock(pool->sync);
    if (code == CKPTD_OK) {
        slot_move(target, SLOT_FREE);
        return;
    }

    slot_move(target, SLOT_ABSENT);
    if (count_existing(pool) > 0) {
        pool->memory.slots = count_existing(pool);
        sync_warn(pool->sync, "%s; going on with %u", error.message, pool->memory.slots);
    } else {
        pool->failure = error;
        pool->wanted_slots = 0;
    }
}

static void pin(slot_pool *pool, slot *target)
{
    const int device = pool->pin_device;
    sync_unlock(pool->sync);
    ckptd_error error;
    const ckptd_code code = cuda_pin_reporting(target->bytes, target->size_bytes, device,
                                               note_progress, pool->sync, &target->pins, &error);
    sync_lock(pool->sync);
    if (code != CKPTD_OK && !pool->sync->stopping) {
        sync_warn(pool->sync,
                  "%s; going on unpinned, so device copies are slower and block the caller",
                  error.message);
    }
    target->pin_tried = true;
    slot_move(target, SLOT_FREE);
}

static void populate(slot_pool *pool, slot *target)
{
    sync_unlock(pool->sync);
    touch_all(pool->sync, target, slot_populate);
    sync_lock(pool->sync);
    slot_move(target, SLOT_FREE);
}

static void destroy(slot_pool *pool, slot *target)
{
    sync_unlock(pool->sync);
    slot_destroy(target);
    sync_lock(pool->sync);
    slot_move(target, SLOT_ABSENT);
}

static void *run_tasks(void *argument)
{
    static void (*const actions[])(slot_pool *, slot *) = {
        [TASK_MAKE] = make, [TASK_PIN] = pin, [TASK_POPULATE] = populate, [TASK_DESTROY] = destroy};
    slot_pool *pool = argument;
    sync_lock(pool->sync);
    while (!pool->sync->stopping) {
        const slot_task task = most_urgent_task(pool);
        if (task == TASK_NONE) {
            sync_sleep(pool->sync);
            continue;
        }
        slot *target = find_needing(pool, task);
        assert(target != NULL);
        slot_move(target, SLOT_PREPARING);
        actions[task](pool, target);
        sync_notify_progress(pool->sync);
    }
    sync_unlock(pool->sync);
    return NULL;
}

void slot_pool_init(slot_pool *pool, handle_sync *sync, void (*on_request)(void *context),
                    void *context)
{
    *pool = (slot_pool){.sync = sync,
                        .on_request = on_request,
                        .context = context,
                        .pin_device = SLOT_POOL_NO_DEVICE};
}

ckptd_code slot_pool_start(slot_pool *pool, ckptd_error *error)
{
    return library_thread_start(&pool->thread, "ckptd-keeper", run_tasks, pool, error);
}

void slot_pool_free(slot_pool *pool)
{
    assert(!pool->thread.started);
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        if (pool->slots[i].state != SLOT_ABSENT) {
            slot_destroy(&pool->slots[i]);
        }
    }
}

/* ---- The caller's thread ---- */

static void ask(slot_pool *pool, const slot_request *wanted)
{
    reservation_ask(&pool->memory, wanted);
    pool->on_request(pool->context);
}

static ckptd_code await_answer(slot_pool *pool, waiter *wait, ckptd_error *error)
{
    while (reservation_is_awaited(&pool->memory)) {
        TRY(waiter_pause(wait, "the daemon to grant memory", error));
    }
    return CKPTD_OK;
}

static ckptd_code obtain_memory(slot_pool *pool, const slot_request *wanted, waiter *wait,
                                ckptd_error *error)
{
    const reservation *memory = &pool->memory;
    /* An answer that is on its way can change the size of slot, unless it only adds slots. */
    if (!reservation_fits(memory, wanted) || memory->asked.size_bytes != memory->slot_bytes) {
        TRY(await_answer(pool, wait, error));
    }
    if (reservation_fits(memory, wanted)) {
        if (reservation_is_worth_asking(memory, wanted)) {
            ask(pool, wanted);
        }
        /* Whether a save can stay in memory turns on a second slot. */
        if (wanted->slots > MESSAGE_USUAL_SLOTS && memory->slots < MESSAGE_USUAL_SLOTS) {
            return await_answer(pool, wait, error);
        }
        return CKPTD_OK;
    }
    /* A job that saves in windows asks again each time, since memory may have come free. */
    ask(pool, wanted);
    TRY(await_answer(pool, wait, error));
    if (!reservation_fits(memory, wanted) && memory->refusal.code != CKPTD_OK) {
        *error = memory->refusal;
        return error_code(error);
    }
    return CKPTD_OK;
}

static void want_slots(slot_pool *pool, unsigned count, int device)
{
    pool->wanted_slots = (unsigned)size_max(pool->wanted_slots, count);
    pool->failure.code = CKPTD_OK;
    if (pool->pin_device == SLOT_POOL_NO_DEVICE) {
        pool->pin_device = device;
    }
    sync_notify(pool->sync);
}

void slot_pool_expect(slot_pool *pool, const slot_request *wanted, int device)
{
    if (reservation_is_worth_asking(&pool->memory, wanted)) {
        ask(pool, wanted);
    }
    want_slots(pool, wanted->slots, device);
}

ckptd_code slot_pool_prepare(slot_pool *pool, const slot_request *wanted, int device,
                             ckptd_error *error)
{
    waiter wait = waiter_begin(pool->sync);
    TRY(obtain_memory(pool, wanted, &wait, error));
    want_slots(pool, wanted->slots, device);
    while (pool->failure.code != CKPTD_OK || most_urgent_task(pool) != TASK_NONE ||
           count_in(pool, SLOT_PREPARING) > 0 || reservation_is_awaited(&pool->memory)) {
        TRY(slot_pool_pause(pool, &wait, error));
    }
    return CKPTD_OK;
}

ckptd_code slot_pool_reserve(slot_pool *pool, const slot_request *wanted, int device, waiter *wait,
                             ckptd_error *error)
{
    TRY(obtain_memory(pool, wanted, wait, error));
    want_slots(pool, count_busy(pool) + 1, device);
    return CKPTD_OK;
}

slot *slot_pool_take(slot_pool *pool)
{
    slot *taken = find_needing(pool, TASK_NONE);
    if (taken != NULL) {
        slot_move(taken, SLOT_BUSY);
        taken->users = 1;
        taken->contents = (slot_contents){0};
        taken->shared_bytes = 0;
    }
    return taken;
}

slot *slot_pool_share(slot_pool *pool, uint64_t size_bytes)
{
    for (slot *each = pool->slots; each < pool->slots + MESSAGE_MAX_SLOTS; each++) {
        if (each->state == SLOT_BUSY && each->shared_bytes > 0 &&
            size_fits(each->shared_bytes, size_bytes, each->size_bytes)) {
            slot_retain(each);
            return each;
        }
    }
    return NULL;
}

bool slot_pool_is_exhausted(const slot_pool *pool)
{
    return count_busy(pool) >= pool->memory.slots;
}

ckptd_code slot_pool_pause(slot_pool *pool, waiter *wait, ckptd_error *error)
{
    if (pool->failure.code != CKPTD_OK) {
        *error = pool->failure;
        return error_code(error);
    }
    return waiter_pause(wait, "a slot to be made ready", error);
}

void slot_pool_mark_newest(slot_pool *pool, slot *filled)
{
    assert(filled->users > 0);
    filled->contents = (slot_contents){.age = ++pool->newest_age};
}

unsigned slot_pool_index(const slot_pool *pool, const slot *member)
{
    assert(member >= pool->slots && member < pool->slots + MESSAGE_MAX_SLOTS);
    return (unsigned)(member - pool->slots);
}

const slot *slot_pool_find_inherited(const slot_pool *pool, int64_t step)
{
    const slot *first = &pool->slots[0];
    if (first->state != SLOT_INHERITED && first->state != SLOT_FREE) {
        return NULL;
    }
    return first->contents.table_bytes > 0 && first->contents.step == step ? first : NULL;
}

void slot_pool_drop_all(slot_pool *pool)
{
    pool->memory = (reservation){0};
    sync_notify(pool->sync);
}

void slot_pool_fill_stats(const slot_pool *pool, ckptd_stats *stats)
{
    stats->slot_bytes = pool->memory.slot_bytes;
    stats->slots = pool->memory.slots;
    stats->windowed = reservation_is_for_windows(&pool->memory);
    stats->pinned = 0;
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        const slot *each = &pool->slots[i];
        if (each->state != SLOT_ABSENT && each->state != SLOT_PREPARING && each->pins != NULL) {
            stats->pinned++;
        }
    }
}

/* ---- The connection's thread ---- */

void slot_pool_grant(slot_pool *pool, uint64_t request, uint64_t slot_bytes, unsigned slots)
{
    const bool lacked_second = pool->memory.lacks_second;
    reservation_grant(&pool->memory, request, slot_bytes, slots);
    if (pool->memory.lacks_second && !lacked_second) {
        sync_warn(pool->sync,
                  "%s: there is memory for only one slot of %s, so a save waits until the one "
                  "before it is durable",
                  pool->sync->config->run_path, text_size(slot_bytes).text);
    }
}

void slot_pool_refuse(slot_pool *pool, const ckptd_error *cause)
{
    reservation_refuse(&pool->memory, cause);
}

void slot_pool_inherit(slot_pool *pool, int fd, const slot_contents *contents)
{
    reservation *memory = &pool->memory;
    if (memory->slot_bytes != 0 || memory->requests != 0 || pool->sync->replaced) {
        forkguard_close(&fd);
        return;
    }
    slot *first = &pool->slots[0];
    ckptd_error ignored;
    if (slot_adopt(first, fd, &ignored) != CKPTD_OK) {
        return;
    }
    slot_move(first, SLOT_INHERITED);
    first->contents = *contents;
    first->contents.age = ++pool->newest_age;
    memory->asked = (slot_request){.size_bytes = first->size_bytes, .slots = 1};
    memory->slot_bytes = first->size_bytes;
    memory->slots = 1;
}

uint64_t slot_pool_room_bytes(const slot_pool *pool)
{
    return machine_available_bytes() / 4 * 3 + count_existing(pool) * pool->memory.slot_bytes;
}

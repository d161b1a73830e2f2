#include "client/lib/slots/slot_pool.h"

#include <inttypes.h>
#include <stdatomic.h>

#include "client/lib/session/handle.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/machine.h"
#include "common/util/thread.h"

#define WARM_PIECE_BYTES (32 * MIB)
#define DAEMON_PATIENCE_MS 100

static unsigned count_in(const slot_pool_state *keeper, slot_state state)
{
    unsigned count = 0;
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        count += keeper->slots[i].state == state;
    }
    return count;
}

static unsigned count_existing(const slot_pool_state *keeper)
{
    return MESSAGE_MAX_SLOTS - count_in(keeper, SLOT_ABSENT);
}

static bool is_unfit(const ckptd *handle, const slot *place)
{
    return place->state == SLOT_FREE &&
           (place->tainted || place->size_bytes != handle->memory.slot_bytes);
}

/* An inherited slot is left alone until it is wanted, so as not to slow the restore from it. */
static bool lacks_pages(const ckptd *handle, const slot *place)
{
    return place->state == SLOT_FREE && !place->populated && handle->keeper.warm_target > 0;
}

static bool lacks_pins(const ckptd *handle, const slot *place)
{
    return place->state == SLOT_FREE && handle->keeper.pin_device != SLOT_POOL_NO_DEVICE &&
           !place->pin_tried;
}

static bool is_wanted(const ckptd *handle, const slot *place)
{
    return place->state == SLOT_ABSENT &&
           count_existing(&handle->keeper) <
               size_min(handle->keeper.warm_target, handle->memory.slots);
}

static bool is_ready(const ckptd *handle, const slot *place)
{
    return place->state == SLOT_FREE && !is_unfit(handle, place) && !lacks_pages(handle, place) &&
           !lacks_pins(handle, place);
}

/* Of those that pass, the one with the oldest save. */
static slot *find(ckptd *handle, bool (*test)(const ckptd *, const slot *))
{
    slot *found = NULL;
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        slot *place = &handle->keeper.slots[i];
        if (test(handle, place) &&
            (found == NULL || (place->state == SLOT_FREE && place->held.age < found->held.age))) {
            found = place;
        }
    }
    return found;
}

/* ---- The keeper's thread ---- */

/* Without the mutex: keeps waits from timing out. False once the handle is being closed. */
static bool note_progress(void *argument)
{
    ckptd *handle = argument;
    pthread_mutex_lock(&handle->mutex);
    handle->progress_ms = clock_ms();
    const bool goes_on = !handle->stopping;
    pthread_mutex_unlock(&handle->mutex);
    return goes_on;
}

typedef struct warming {
    ckptd *handle;
    const slot *place;
    void (*touch)(const slot *place, uint64_t offset, uint64_t size_bytes);
    _Atomic uint64_t next_offset;
} warming;

static void warm_pieces(void *argument, unsigned member)
{
    (void)member;
    warming *work = argument;
    do {
        const uint64_t offset = atomic_fetch_add(&work->next_offset, WARM_PIECE_BYTES);
        if (offset >= work->place->size_bytes) {
            return;
        }
        work->touch(work->place, offset,
                    size_min(WARM_PIECE_BYTES, work->place->size_bytes - offset));
    } while (note_progress(work->handle));
}

static void warm(ckptd *handle, slot *place, void (*touch)(const slot *, uint64_t, uint64_t))
{
    warming work = {handle, place, touch, 0};
    thread_team(
        (unsigned)size_min(handle->threads, size_div_up(place->size_bytes, WARM_PIECE_BYTES)),
        warm_pieces, &work);
    place->populated = true;
}

static void populate(ckptd *handle, slot *place)
{
    pthread_mutex_unlock(&handle->mutex);
    warm(handle, place, slot_populate);
    pthread_mutex_lock(&handle->mutex);
    place->state = SLOT_FREE;
}

static void make(ckptd *handle, slot *place)
{
    slot_pool_state *keeper = &handle->keeper;
    const uint64_t size_bytes = handle->memory.slot_bytes;
    pthread_mutex_unlock(&handle->mutex);
    ckptd_error error;
    const ckptd_code code = slot_create(place, size_bytes, &error);
    if (code == CKPTD_OK) {
        warm(handle, place, slot_warm);
    }
    pthread_mutex_lock(&handle->mutex);

    place->state = code == CKPTD_OK ? SLOT_FREE : SLOT_ABSENT;
    if (code != CKPTD_OK && count_existing(keeper) > 0) {
        handle->memory.slots = count_existing(keeper);
        handle_warn(handle, "%s; going on with %u", error.message, handle->memory.slots);
    } else if (code != CKPTD_OK) {
        keeper->failure = error;
        keeper->warm_target = 0;
    }
}

static void pin(ckptd *handle, slot *place)
{
    const int device = handle->keeper.pin_device;
    pthread_mutex_unlock(&handle->mutex);
    ckptd_error error;
    const ckptd_code code = cuda_pin_reporting(place->bytes, place->size_bytes, device,
                                               note_progress, handle, &place->pins, &error);
    pthread_mutex_lock(&handle->mutex);
    if (code != CKPTD_OK && !handle->stopping) {
        handle_warn(handle,
                    "%s; going on unpinned, so device copies are slower and block the caller",
                    error.message);
    }
    place->pin_tried = true;
    place->state = SLOT_FREE;
}

static void destroy(ckptd *handle, slot *place)
{
    pthread_mutex_unlock(&handle->mutex);
    slot_destroy(place);
    pthread_mutex_lock(&handle->mutex);
    place->state = SLOT_ABSENT;
}

static const struct {
    bool (*test)(const ckptd *, const slot *);
    void (*act)(ckptd *, slot *);
} duties[] = {{is_unfit, destroy}, {lacks_pages, populate}, {lacks_pins, pin}, {is_wanted, make}};

static void *run_keeper(void *argument)
{
    ckptd *handle = argument;
    pthread_mutex_lock(&handle->mutex);
    for (size_t duty = 0; !handle->stopping;) {
        slot *place = find(handle, duties[duty].test);
        if (place != NULL) {
            place->state = SLOT_KEEPERS;
            duties[duty].act(handle, place);
            handle_advanced(handle);
            duty = 0;
        } else if (++duty == COUNT_OF(duties)) {
            pthread_cond_wait(&handle->changed, &handle->mutex);
            duty = 0;
        }
    }
    pthread_mutex_unlock(&handle->mutex);
    return NULL;
}

ckptd_code slot_pool_start(ckptd *handle, ckptd_error *error)
{
    handle->keeper.pin_device = SLOT_POOL_NO_DEVICE;
    TRY(thread_start(&handle->keeper.thread, "ckptd-keeper", run_keeper, handle, error));
    handle->keeper.started = true;
    return CKPTD_OK;
}

void slot_pool_finish(ckptd *handle)
{
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        if (handle->keeper.slots[i].state != SLOT_ABSENT) {
            slot_destroy(&handle->keeper.slots[i]);
        }
    }
}

/* ---- The caller's thread ---- */

static void aim_for(ckptd *handle, unsigned count, int device)
{
    slot_pool_state *keeper = &handle->keeper;
    keeper->warm_target = (unsigned)size_max(keeper->warm_target, count);
    keeper->failure.code = CKPTD_OK;
    if (keeper->pin_device == SLOT_POOL_NO_DEVICE) {
        keeper->pin_device = device;
    }
    pthread_cond_broadcast(&handle->changed);
}

static ckptd_code await_keeper(ckptd *handle, waiter *wait, ckptd_error *error)
{
    if (handle->keeper.failure.code != CKPTD_OK) {
        *error = handle->keeper.failure;
        return error_code(error);
    }
    return handle_pause(handle, wait, "a slot to be made ready", error);
}

static bool all_busy(const ckptd *handle)
{
    return count_in(&handle->keeper, SLOT_BUSY) >= handle->memory.slots;
}

/* Counts the back-pressure, and warns of it. */
static void note_busy(ckptd *handle, uint64_t *count, const char *consequence)
{
    if (handle_is_worth_warning(++*count)) {
        handle_warn(handle,
                    "%s: every slot is busy, so %s (%" PRIu64 " of %" PRIu64
                    " saves so far). Save less often, or to a faster disk",
                    handle->run.path, consequence, *count,
                    handle->stats.saves_accepted + handle->stats.saves_skipped +
                        (handle->on_busy == CKPTD_BUSY_WAIT));
    }
}

/* A memory_only save that another has overtaken frees its slot as soon as the daemon hears of that.
 */
static bool awaits_daemon_only(const ckptd *handle)
{
    bool overtakable = false;
    const pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        if (overtakable && each->memory_only) {
            return true;
        }
        overtakable |= each->memory_only && !each->flush_wanted;
    }
    return false;
}

static ckptd_code await_disk(ckptd *handle, waiter *wait, ckptd_error *error)
{
    note_busy(handle, &handle->stats.busy_waits, "training waits for the disk");
    const uint64_t began_ns = clock_ns();
    ckptd_code code = CKPTD_OK;
    while (code == CKPTD_OK && all_busy(handle)) {
        code = handle_check_current(handle, error);
        code = code == CKPTD_OK ? handle_pause(handle, wait, "a free slot", error) : code;
    }
    handle->stats.busy_wait_ns += clock_ns() - began_ns;
    return code;
}

ckptd_code slot_pool_take(ckptd *handle, const need *wanted, int device, slot **taken,
                          ckptd_error *error)
{
    waiter wait = handle_waiter(handle);
    TRY(reservation_obtain(handle, wanted, &wait, error));
    aim_for(handle, count_in(&handle->keeper, SLOT_BUSY) + 1, device);
    while ((*taken = find(handle, is_ready)) == NULL) {
        if (handle->memory.slots == 1) {
            ledger_flush(handle, UINT64_MAX); /* or it would hold the only slot for ever */
        }
        TRY(handle_check_current(handle, error));
        if (!all_busy(handle)) {
            TRY(await_keeper(handle, &wait, error));
        } else if (awaits_daemon_only(handle) && clock_ms() - wait.began_ms < DAEMON_PATIENCE_MS) {
            TRY(handle_pause(handle, &wait, "a free slot", error));
        } else if (handle->on_busy == CKPTD_BUSY_SKIP) {
            note_busy(handle, &handle->stats.saves_skipped, "this save is skipped");
            return CKPTD_OK;
        } else {
            TRY(await_disk(handle, &wait, error));
        }
    }
    (*taken)->state = SLOT_BUSY;
    (*taken)->users = 1;
    (*taken)->held = (slot_contents){0};
    return CKPTD_OK;
}

void slot_pool_give_back(ckptd *handle, slot *taken)
{
    if (--taken->users == 0) {
        taken->state = SLOT_FREE;
        pthread_cond_broadcast(&handle->changed);
    }
}

void slot_pool_expect(ckptd *handle, const need *wanted, int device)
{
    reservation_expect(handle, wanted);
    aim_for(handle, wanted->slots, device);
}

static bool is_at_work(ckptd *handle)
{
    for (size_t i = 0; i < COUNT_OF(duties); i++) {
        if (find(handle, duties[i].test) != NULL) {
            return true;
        }
    }
    return count_in(&handle->keeper, SLOT_KEEPERS) > 0 ||
           handle->memory.answers < handle->memory.requests;
}

ckptd_code slot_pool_prepare(ckptd *handle, const need *wanted, int device, ckptd_error *error)
{
    waiter wait = handle_waiter(handle);
    TRY(reservation_obtain(handle, wanted, &wait, error));
    aim_for(handle, wanted->slots, device);
    while (handle->keeper.failure.code != CKPTD_OK || is_at_work(handle)) {
        TRY(await_keeper(handle, &wait, error));
    }
    return CKPTD_OK;
}

void slot_pool_inherit(ckptd *handle, int fd, const slot_contents *held)
{
    grant *memory = &handle->memory;
    slot *place = &handle->keeper.slots[0];
    ckptd_error ignored;
    if (memory->slot_bytes != 0 || memory->requests != 0 || handle->replaced) {
        forkguard_close(&fd);
    } else if (slot_adopt(place, fd, &ignored) == CKPTD_OK) {
        place->state = SLOT_FREE;
        place->held = *held;
        place->held.age = ++handle->keeper.newest_age;
        memory->asked = (need){.size_bytes = place->size_bytes, .slots = 1};
        memory->slot_bytes = place->size_bytes;
        memory->slots = 1;
    }
}

const slot *slot_pool_find_inherited(const slot_pool_state *keeper, int64_t step)
{
    const slot *place = &keeper->slots[0];
    return place->state == SLOT_FREE && place->held.table_bytes > 0 && place->held.step == step
               ? place
               : NULL;
}

unsigned slot_pool_count_pinned(const slot_pool_state *keeper)
{
    unsigned count = 0;
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        const slot *place = &keeper->slots[i];
        count += (place->state == SLOT_FREE || place->state == SLOT_BUSY) && place->pins != NULL;
    }
    return count;
}

uint64_t slot_pool_room_bytes(const ckptd *handle)
{
    return machine_available_bytes() / 4 * 3 +
           count_existing(&handle->keeper) * handle->memory.slot_bytes;
}

#include "client/lib/keeper.h"

#include <inttypes.h>
#include <stdatomic.h>

#include "client/lib/handle.h"
#include "proto/base/clock.h"
#include "proto/base/machine.h"
#include "proto/base/pages.h"
#include "proto/base/thread.h"

#define WARM_PIECE_BYTES (32 * MIB)

static unsigned count_in(const keeper_state *keeper, slot_state state)
{
    unsigned count = 0;
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        count += keeper->slots[i].state == state;
    }
    return count;
}

static unsigned count_existing(const keeper_state *keeper)
{
    return MESSAGE_MAX_SLOTS - count_in(keeper, SLOT_ABSENT);
}

static bool is_unfit(const keeper_state *keeper, const slot *place)
{
    return place->state == SLOT_FREE && (place->tainted || place->size_bytes < keeper->slot_bytes);
}

static bool lacks_pins(const keeper_state *keeper, const slot *place)
{
    return place->state == SLOT_FREE && keeper->pin_device != KEEPER_NO_DEVICE && !place->pin_tried;
}

static bool is_wanted(const keeper_state *keeper, const slot *place)
{
    return place->state == SLOT_ABSENT &&
           count_existing(keeper) < size_min(keeper->warm_target, keeper->granted);
}

static bool is_ready(const keeper_state *keeper, const slot *place)
{
    return place->state == SLOT_FREE && !is_unfit(keeper, place) && !lacks_pins(keeper, place);
}

static slot *find(keeper_state *keeper, bool (*test)(const keeper_state *, const slot *))
{
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        if (test(keeper, &keeper->slots[i])) {
            return &keeper->slots[i];
        }
    }
    return NULL;
}

/* ---- The keeper's thread ---- */

typedef struct warming {
    ckptd *handle;
    const slot *place;
    _Atomic uint64_t next_offset;
} warming;

static void warm_pieces(void *argument, unsigned member)
{
    (void)member;
    warming *work = argument;
    for (bool stopping = false; !stopping;) {
        const uint64_t offset = atomic_fetch_add(&work->next_offset, WARM_PIECE_BYTES);
        if (offset >= work->place->size_bytes) {
            return;
        }
        slot_warm(work->place, offset,
                  size_min(WARM_PIECE_BYTES, work->place->size_bytes - offset));
        pthread_mutex_lock(&work->handle->mutex);
        work->handle->progress_ms = clock_ms();
        stopping = work->handle->stopping;
        pthread_mutex_unlock(&work->handle->mutex);
    }
}

static void make(ckptd *handle, slot *place)
{
    keeper_state *keeper = &handle->keeper;
    const uint64_t size_bytes = keeper->slot_bytes;
    pthread_mutex_unlock(&handle->mutex);
    ckptd_error error;
    const ckptd_code code = slot_create(place, size_bytes, &error);
    if (code == CKPTD_OK) {
        warming work = {handle, place, 0};
        thread_team((unsigned)size_min(handle->threads, size_div_up(size_bytes, WARM_PIECE_BYTES)),
                    warm_pieces, &work);
    }
    pthread_mutex_lock(&handle->mutex);

    place->state = code == CKPTD_OK ? SLOT_FREE : SLOT_ABSENT;
    if (code != CKPTD_OK && count_existing(keeper) > 0) {
        keeper->granted = count_existing(keeper);
        handle_warn(handle, "%s; going on with %u", error.message, keeper->granted);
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
    const ckptd_code code = cuda_pin(place->bytes, place->size_bytes, device, &place->pins, &error);
    pthread_mutex_lock(&handle->mutex);
    if (code != CKPTD_OK) {
        place->pins = NULL;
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

static void *run_keeper(void *argument)
{
    static const struct {
        bool (*test)(const keeper_state *, const slot *);
        void (*act)(ckptd *, slot *);
    } duties[] = {{is_unfit, destroy}, {lacks_pins, pin}, {is_wanted, make}};

    ckptd *handle = argument;
    pthread_mutex_lock(&handle->mutex);
    for (size_t duty = 0; !handle->stopping;) {
        slot *place = find(&handle->keeper, duties[duty].test);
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

ckptd_code keeper_start(ckptd *handle, ckptd_error *error)
{
    handle->keeper.pin_device = KEEPER_NO_DEVICE;
    TRY(thread_start(&handle->keeper.thread, "ckptd-keeper", run_keeper, handle, error));
    handle->keeper.started = true;
    return CKPTD_OK;
}

void keeper_finish(ckptd *handle)
{
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        if (handle->keeper.slots[i].state != SLOT_ABSENT) {
            slot_destroy(&handle->keeper.slots[i]);
        }
    }
}

/* ---- The caller's thread ---- */

/* With room to grow, so that a state that gains a little with each step keeps its slots. */
static uint64_t slot_size_for(uint64_t size_bytes)
{
    const uint64_t spare_bytes = size_max(size_bytes / 64, size_min(size_bytes, 2 * MIB));
    return size_round_up(size_bytes + spare_bytes, HUGE_PAGE_BYTES);
}

static void ask_for(ckptd *handle, uint64_t size_bytes)
{
    keeper_state *keeper = &handle->keeper;
    const uint64_t slot_bytes = slot_size_for(size_bytes);
    if (slot_bytes <= MESSAGE_FREE_SLOT_BYTES) {
        keeper->slot_bytes = slot_bytes;
        keeper->granted = MESSAGE_USUAL_SLOTS;
    } else {
        keeper->wanted_bytes = slot_bytes;
    }
    link_wake(handle);
}

static ckptd_code obtain_grant(ckptd *handle, uint64_t size_bytes, waiter *wait, ckptd_error *error)
{
    keeper_state *keeper = &handle->keeper;
    for (bool asked = false; keeper->slot_bytes < size_bytes;) {
        if (keeper->wanted_bytes >= size_bytes) {
            TRY(handle_pause(handle, wait, "the daemon to grant memory", error));
        } else if (asked) {
            *error = keeper->refusal;
            return error_code(error);
        } else {
            ask_for(handle, size_bytes);
            asked = true;
        }
    }
    return CKPTD_OK;
}

static void aim_for(ckptd *handle, unsigned count, int device)
{
    keeper_state *keeper = &handle->keeper;
    keeper->warm_target = (unsigned)size_max(keeper->warm_target, count);
    keeper->failure.code = CKPTD_OK;
    if (keeper->pin_device == KEEPER_NO_DEVICE) {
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

static bool all_busy(const keeper_state *keeper)
{
    return count_in(keeper, SLOT_BUSY) >= keeper->granted;
}

/* Back-pressure. The warning comes at the first, second, fourth... time. */
static ckptd_code await_disk(ckptd *handle, waiter *wait, ckptd_error *error)
{
    const uint64_t count = ++handle->stats.busy_waits;
    if ((count & (count - 1)) == 0) {
        handle_warn(handle,
                    "%s: every slot is busy, so training waits for the disk (%" PRIu64
                    " of %" PRIu64 " saves so far). Save less often, or to a faster disk",
                    handle->run.path, count, handle->stats.saves_accepted + 1);
    }
    const uint64_t began_ns = clock_ns();
    ckptd_code code = CKPTD_OK;
    while (code == CKPTD_OK && all_busy(&handle->keeper)) {
        code = handle_pause(handle, wait, "a free slot", error);
    }
    handle->stats.busy_wait_ns += clock_ns() - began_ns;
    return code;
}

ckptd_code keeper_take(ckptd *handle, uint64_t size_bytes, int device, slot **taken,
                       ckptd_error *error)
{
    keeper_state *keeper = &handle->keeper;
    waiter wait = handle_waiter(handle);
    TRY(obtain_grant(handle, size_bytes, &wait, error));
    aim_for(handle, count_in(keeper, SLOT_BUSY) + 1, device);
    while ((*taken = find(keeper, is_ready)) == NULL) {
        TRY(all_busy(keeper) ? await_disk(handle, &wait, error)
                             : await_keeper(handle, &wait, error));
    }
    (*taken)->state = SLOT_BUSY;
    return CKPTD_OK;
}

void keeper_give_back(ckptd *handle, slot *taken)
{
    taken->state = SLOT_FREE;
    pthread_cond_broadcast(&handle->changed);
}

void keeper_expect(ckptd *handle, uint64_t size_bytes, int device)
{
    if (size_bytes > size_max(handle->keeper.slot_bytes, handle->keeper.wanted_bytes)) {
        ask_for(handle, size_bytes);
    }
    aim_for(handle, MESSAGE_USUAL_SLOTS, device);
}

ckptd_code keeper_prepare(ckptd *handle, uint64_t size_bytes, int device, ckptd_error *error)
{
    keeper_state *keeper = &handle->keeper;
    waiter wait = handle_waiter(handle);
    TRY(obtain_grant(handle, size_bytes, &wait, error));
    aim_for(handle, MESSAGE_USUAL_SLOTS, device);
    while (keeper->failure.code != CKPTD_OK || count_in(keeper, SLOT_KEEPERS) > 0 ||
           find(keeper, is_unfit) != NULL || find(keeper, lacks_pins) != NULL ||
           find(keeper, is_wanted) != NULL) {
        TRY(await_keeper(handle, &wait, error));
    }
    return CKPTD_OK;
}

unsigned keeper_count_pinned(const keeper_state *keeper)
{
    unsigned count = 0;
    for (size_t i = 0; i < MESSAGE_MAX_SLOTS; i++) {
        const slot *place = &keeper->slots[i];
        count += (place->state == SLOT_FREE || place->state == SLOT_BUSY) && place->pins != NULL;
    }
    return count;
}

uint64_t keeper_room_bytes(const keeper_state *keeper)
{
    return machine_available_bytes() / 4 * 3 + count_existing(keeper) * keeper->slot_bytes;
}

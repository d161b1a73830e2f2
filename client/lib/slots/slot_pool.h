/* A handle's slots, and the reservation that allows them. Callers say what they want, and the
 * pool's thread brings it about, so the same code serves a save that waits for a slot and warming
 * in the background. All but init, start and free need the lock. */
#ifndef CKPTD_LIB_SLOTS_SLOT_POOL_H
#define CKPTD_LIB_SLOTS_SLOT_POOL_H

#include "client/lib/base/library_thread.h"
#include "client/lib/base/waiter.h"
#include "client/lib/slots/reservation.h"
#include "client/lib/slots/slot.h"
#include "proto/message.h"

#define SLOT_POOL_NO_DEVICE (-1)

typedef struct slot_pool {
    handle_sync *sync;
    /* The reservation has something new for the daemon. Called with the lock held. */
    void (*on_request)(void *context);
    void *context;
    library_thread thread;

    reservation memory; /* others may read it */
    slot slots[MESSAGE_MAX_SLOTS];
    uint64_t newest_age;
    unsigned wanted_slots; /* how many should exist, if so many are granted */
    int pin_device;
    ckptd_error failure; /* of making a slot, when there was no other */
} slot_pool;

void slot_pool_init(slot_pool *pool, handle_sync *sync, void (*on_request)(void *context),
                    void *context);
ckptd_code slot_pool_start(slot_pool *pool, ckptd_error *error);
/* Frees the slots, once the thread has been joined and they have no user. */
void slot_pool_free(slot_pool *pool);

/* ---- For saves. Slots are pinned from the first time that a device is named. ---- */

/* Has all the slots reserved and made in the background. */
void slot_pool_expect(slot_pool *pool, const slot_request *wanted, int device);
/* The same, and waits for them. */
ckptd_code slot_pool_prepare(slot_pool *pool, const slot_request *wanted, int device,
                             ckptd_error *error);

/* Waits until the reservation serves: a slot holds the state, or else has room for windows. Then
 * has one slot made beyond those that are busy. */
ckptd_code slot_pool_reserve(slot_pool *pool, const slot_request *wanted, int device, waiter *wait,
                             ckptd_error *error);

/* Of the slots that are ready, the one with the oldest save; or NULL. The caller is its one user,
 * and ends that with slot_release. */
slot *slot_pool_take(slot_pool *pool);

/* A busy slot that holds stock files and has room for size_bytes more, or NULL. The caller becomes
 * a user of it. */
slot *slot_pool_share(slot_pool *pool, uint64_t size_bytes);

/* If so, only a release can give slot_pool_take something. Otherwise a slot is on its way. */
bool slot_pool_is_exhausted(const slot_pool *pool);

/* One pause for the slot that is on its way. It fails if that could not be made. */
ckptd_code slot_pool_pause(slot_pool *pool, waiter *wait, ckptd_error *error);

/* A busy slot holds a whole save now, so it is the last to be overwritten. */
void slot_pool_mark_newest(slot_pool *pool, slot *filled);

/* Its number in messages to the daemon. */
unsigned slot_pool_index(const slot_pool *pool, const slot *member);

/* The dead trainer's slot, if it still holds the save of `step`; else NULL. A handle's own saves
 * are read back from the disk, so that a restore after one also shows that it is sound. */
const slot *slot_pool_find_inherited(const slot_pool *pool, int64_t step);

/* Gives the reservation up, and has every slot freed. */
void slot_pool_drop_all(slot_pool *pool);

/* Sets the fields that describe slots. */
void slot_pool_fill_stats(const slot_pool *pool, ckptd_stats *stats);

/* ---- For what the daemon says. The caller notifies those who wait. ---- */

void slot_pool_grant(slot_pool *pool, uint64_t request, uint64_t slot_bytes, unsigned slots);
void slot_pool_refuse(slot_pool *pool, const ckptd_error *cause);

/* Takes over a dead trainer's slot, unless it has asked for memory of its own. It owns `fd` then,
 * whatever comes of it. */
void slot_pool_inherit(slot_pool *pool, int fd, const slot_contents *contents);

/* How much memory this process can give to slots, with a margin left for the trainer. */
uint64_t slot_pool_room_bytes(const slot_pool *pool);

#endif

/* A handle's slots. Callers say what they want, and the keeper's thread brings it about, so the
 * same code serves a save that waits for a slot and warming in the background. All but start and
 * finish need the handle's mutex. */
#ifndef CKPTD_LIB_SLOTS_SLOT_POOL_H
#define CKPTD_LIB_SLOTS_SLOT_POOL_H

#include <pthread.h>

#include "client/lib/slots/reservation.h"
#include "client/lib/slots/slot.h"
#include "proto/message.h"

#define SLOT_POOL_NO_DEVICE (-1)

typedef struct slot_pool_state {
    pthread_t thread;
    bool started;
    slot slots[MESSAGE_MAX_SLOTS];

    uint64_t newest_age;
    unsigned warm_target; /* how many slots should exist, if so many are granted */
    int pin_device;
    ckptd_error failure; /* of making a slot, when there was no other */
} slot_pool_state;

ckptd_code slot_pool_start(ckptd *handle, ckptd_error *error);
/* Frees the slots, once no thread is left. */
void slot_pool_finish(ckptd *handle);

/* Gives a busy slot, pinned if a device is named: of those that are free, the one with the oldest
 * save. One that is smaller than the state is for windows. *taken is NULL if the save is skipped.
 */
ckptd_code slot_pool_take(ckptd *handle, const need *wanted, int device, slot **taken,
                          ckptd_error *error);
void slot_pool_give_back(ckptd *handle, slot *taken);

/* Has all the slots made in the background, and pinned if a device is named. */
void slot_pool_expect(ckptd *handle, const need *wanted, int device);
/* The same, and waits for them. */
ckptd_code slot_pool_prepare(ckptd *handle, const need *wanted, int device, ckptd_error *error);

/* Takes over a dead trainer's slot as the first. It owns `fd` then, whatever comes of it. */
void slot_pool_inherit(ckptd *handle, int fd, const slot_contents *held);

/* The dead trainer's slot, if it still holds the save of `step`; else NULL. A handle's own saves
 * are read back from the disk, so that a restore after one also shows that it is sound. */
const slot *slot_pool_find_inherited(const slot_pool_state *keeper, int64_t step);

unsigned slot_pool_count_pinned(const slot_pool_state *keeper);

/* How much memory this process can give to slots, with a margin left for the trainer. */
uint64_t slot_pool_room_bytes(const ckptd *handle);

#endif

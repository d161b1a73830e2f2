/* A handle's slots. Callers say what they want, and the keeper's thread brings it about, so the
 * same code serves a save that waits for a slot and warming in the background. All but start and
 * finish need the handle's mutex. */
#ifndef CKPTD_LIB_KEEPER_H
#define CKPTD_LIB_KEEPER_H

#include <pthread.h>

#include "client/lib/grant.h"
#include "client/lib/slot.h"
#include "proto/wire/message.h"

#define KEEPER_NO_DEVICE (-1)

typedef struct keeper_state {
    pthread_t thread;
    bool started;
    slot slots[MESSAGE_MAX_SLOTS];

    uint64_t newest_age;
    unsigned warm_target; /* how many slots should exist, if so many are granted */
    int pin_device;
    ckptd_error failure; /* of making a slot, when there was no other */
} keeper_state;

ckptd_code keeper_start(ckptd *handle, ckptd_error *error);
/* Frees the slots, once no thread is left. */
void keeper_finish(ckptd *handle);

/* Gives a busy slot, pinned if a device is named: of those that are free, the one with the oldest
 * save. One that is smaller than the state is for windows. *taken is NULL if the save is skipped.
 */
ckptd_code keeper_take(ckptd *handle, const need *wanted, int device, slot **taken,
                       ckptd_error *error);
void keeper_give_back(ckptd *handle, slot *taken);

/* Has all the slots made in the background, and pinned if a device is named. */
void keeper_expect(ckptd *handle, const need *wanted, int device);
/* The same, and waits for them. */
ckptd_code keeper_prepare(ckptd *handle, const need *wanted, int device, ckptd_error *error);

/* Takes over a dead trainer's slot as the first. It owns `fd` then, whatever comes of it. */
void keeper_inherit(ckptd *handle, int fd, const slot_contents *held);

/* The dead trainer's slot, if it still holds the save of `step`; else NULL. A handle's own saves
 * are read back from the disk, so that a restore after one also shows that it is sound. */
const slot *keeper_find_inherited(const keeper_state *keeper, int64_t step);

unsigned keeper_count_pinned(const keeper_state *keeper);

/* How much memory this process can give to slots, with a margin left for the trainer. */
uint64_t keeper_room_bytes(const ckptd *handle);

#endif

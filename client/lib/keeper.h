/* A handle's slots. Callers say what they want, and the keeper's thread brings it about, so the
 * same code serves a save that waits for a slot and warming in the background. All but start and
 * finish need the handle's mutex. */
#ifndef CKPTD_LIB_KEEPER_H
#define CKPTD_LIB_KEEPER_H

#include <pthread.h>

#include "client/lib/slot.h"
#include "proto/wire/message.h"

#define KEEPER_NO_DEVICE (-1)

typedef struct keeper_state {
    pthread_t thread;
    bool started;
    slot slots[MESSAGE_MAX_SLOTS];

    uint64_t slot_bytes; /* the grant: smaller slots are replaced once they are free */
    unsigned granted;
    uint64_t wanted_bytes; /* the link asks for this if it is more; a refusal makes it 0 */
    ckptd_error refusal;

    unsigned warm_target; /* how many slots should exist, at most `granted` */
    int pin_device;
    ckptd_error failure; /* of making a slot, when there was no other */
} keeper_state;

ckptd_code keeper_start(ckptd *handle, ckptd_error *error);
/* Frees the slots, once no thread is left. */
void keeper_finish(ckptd *handle);

/* Gives a busy slot of at least size_bytes, pinned if a device is named. */
ckptd_code keeper_take(ckptd *handle, uint64_t size_bytes, int device, slot **taken,
                       ckptd_error *error);
void keeper_give_back(ckptd *handle, slot *taken);

/* Has all the slots made for size_bytes in the background. */
void keeper_expect(ckptd *handle, uint64_t size_bytes, int device);
/* The same, and waits for them. */
ckptd_code keeper_prepare(ckptd *handle, uint64_t size_bytes, int device, ckptd_error *error);

unsigned keeper_count_pinned(const keeper_state *keeper);

/* How much memory this process can give to slots, with a margin left for the trainer. */
uint64_t keeper_room_bytes(const keeper_state *keeper);

#endif

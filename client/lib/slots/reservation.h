/* How much memory a handle's slots may take, and the requests to the daemon for more. It only keeps
 * count: the slot pool owns it, and does the waiting. */
#ifndef CKPTD_LIB_SLOTS_RESERVATION_H
#define CKPTD_LIB_SLOTS_RESERVATION_H

#include <stdbool.h>

#include "common/util/error.h"

/* The slots that a save needs, or that the daemon is asked for. */
typedef struct slot_request {
    uint64_t size_bytes;     /* of each */
    uint64_t resident_bytes; /* of those, what cannot pass through in windows */
    unsigned slots;
} slot_request;

/* Zeroed, it allows no slot. */
typedef struct reservation {
    uint64_t slot_bytes; /* slots of another size are replaced once they are free */
    unsigned slots;

    uint64_t needed_bytes; /* by the state that was last asked for */
    bool lacks_second;     /* the budget allowed one whole slot only */

    slot_request asked;  /* the latest request */
    uint64_t requests;   /* its number */
    uint64_t answers;    /* the number of the latest that was answered */
    ckptd_error refusal; /* of the latest answer: no daemon could be had */
} reservation;

static inline bool reservation_is_awaited(const reservation *self)
{
    return self->answers < self->requests;
}

/* Whether one slot holds all of the state. */
static inline bool reservation_fits(const reservation *self, const slot_request *wanted)
{
    return wanted->size_bytes <= self->slot_bytes;
}

/* Whether asking ahead of need could gain anything: what was granted and what was last asked for
 * both fall short, or a second slot may have come free. */
bool reservation_is_worth_asking(const reservation *self, const slot_request *wanted);

/* Small slots are granted at once. For others, there is a new request for the daemon. */
void reservation_ask(reservation *self, const slot_request *wanted);

/* The daemon's answer to request number `request`. */
void reservation_grant(reservation *self, uint64_t request, uint64_t slot_bytes, unsigned slots);

/* Answers every request, and leaves what was granted before. */
void reservation_refuse(reservation *self, const ckptd_error *cause);

/* Whether the daemon has answered with a slot too small for the state. */
bool reservation_is_for_windows(const reservation *self);

#endif

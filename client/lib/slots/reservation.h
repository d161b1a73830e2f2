/* How much memory a handle's slots may take, and asking the daemon for more. All of it needs the
 * handle's mutex. */
#ifndef CKPTD_LIB_SLOTS_RESERVATION_H
#define CKPTD_LIB_SLOTS_RESERVATION_H

#include <stdbool.h>

#include "common/util/error.h"

/* What a save needs. */
typedef struct need {
    uint64_t size_bytes;
    uint64_t resident_bytes; /* of those, what cannot pass through in windows */
    unsigned slots;
} need;

typedef struct grant {
    uint64_t slot_bytes; /* slots of another size are replaced once they are free */
    unsigned slots;

    uint64_t needed_bytes; /* by the state that was last asked for */
    bool lacks_second;     /* the budget allowed one whole slot only */

    need asked;        /* the latest request, with the size of slot in size_bytes */
    uint64_t requests; /* the link sends the latest while `answers` is behind */
    uint64_t answers;
    ckptd_error refusal; /* of the latest answer: no daemon could be had */
} grant;

struct waiter;

/* Asks, without waiting, if the grant and what was last asked for fall short, or if a second slot
 * may have come free. */
void reservation_expect(ckptd *handle, const need *wanted);

/* Returns once the grant serves: its slot holds the state, or else has room for windows. */
ckptd_code reservation_obtain(ckptd *handle, const need *wanted, struct waiter *wait,
                              ckptd_error *error);

/* The daemon's answer to request number `request`. */
void reservation_receive(ckptd *handle, uint64_t request, uint64_t slot_bytes, unsigned slots);

#endif

#include "client/lib/slots/reservation.h"

#include "common/util/pages.h"
#include "proto/message.h"

/* With room to grow, so that a state that gains a little with each step keeps its slots. */
static uint64_t slot_size_for(uint64_t size_bytes)
{
    const uint64_t spare_bytes = size_max(size_bytes / 64, size_min(size_bytes, 2 * MIB));
    return size_round_up(size_bytes + spare_bytes, HUGE_PAGE_BYTES);
}

bool reservation_is_worth_asking(const reservation *self, const slot_request *wanted)
{
    if (reservation_is_awaited(self)) {
        return false;
    }
    if (!reservation_fits(self, wanted)) {
        return wanted->size_bytes > self->asked.size_bytes;
    }
    return wanted->slots > self->asked.slots || self->lacks_second;
}

void reservation_ask(reservation *self, const slot_request *wanted)
{
    self->needed_bytes = wanted->size_bytes;
    self->asked = *wanted;
    self->asked.size_bytes =
        reservation_fits(self, wanted) ? self->slot_bytes : slot_size_for(wanted->size_bytes);
    if (self->asked.size_bytes <= MESSAGE_FREE_SLOT_BYTES) {
        self->slot_bytes = self->asked.size_bytes;
        self->slots = wanted->slots;
    } else {
        self->requests++;
    }
}

void reservation_grant(reservation *self, uint64_t request, uint64_t slot_bytes, unsigned slots)
{
    self->lacks_second = slots == 1 && slot_bytes >= self->needed_bytes;
    self->slot_bytes = slot_bytes;
    self->slots = slots;
    self->answers = request;
    self->refusal.code = CKPTD_OK;
}

void reservation_refuse(reservation *self, const ckptd_error *cause)
{
    self->answers = self->requests;
    self->refusal = *cause;
}

bool reservation_is_for_windows(const reservation *self)
{
    return self->slots > 0 && self->slot_bytes < self->needed_bytes &&
           self->answers == self->requests;
}

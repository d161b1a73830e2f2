#include "client/lib/slots/reservation.h"

#include "client/lib/session/handle.h"
#include "common/util/pages.h"
#include "common/util/text.h"

/* With room to grow, so that a state that gains a little with each step keeps its slots. */
static uint64_t slot_size_for(uint64_t size_bytes)
{
    const uint64_t spare_bytes = size_max(size_bytes / 64, size_min(size_bytes, 2 * MIB));
    return size_round_up(size_bytes + spare_bytes, HUGE_PAGE_BYTES);
}

static bool is_awaited(const grant *own)
{
    return own->answers < own->requests;
}

static void ask(ckptd *handle, const need *wanted)
{
    grant *own = &handle->memory;
    const bool fits = wanted->size_bytes <= own->slot_bytes;
    own->needed_bytes = wanted->size_bytes;
    own->asked = *wanted;
    own->asked.size_bytes = fits ? own->slot_bytes : slot_size_for(wanted->size_bytes);
    if (own->asked.size_bytes <= MESSAGE_FREE_SLOT_BYTES) {
        own->slot_bytes = own->asked.size_bytes;
        own->slots = wanted->slots;
        pthread_cond_broadcast(&handle->changed);
    } else {
        own->requests++;
    }
    connection_wake(handle);
}

void reservation_expect(ckptd *handle, const need *wanted)
{
    const grant *own = &handle->memory;
    if (!is_awaited(own) &&
        (wanted->size_bytes > size_max(own->slot_bytes, own->asked.size_bytes) ||
         (wanted->size_bytes <= own->slot_bytes &&
          (wanted->slots > own->asked.slots || own->lacks_second)))) {
        ask(handle, wanted);
    }
}

static ckptd_code await_answer(ckptd *handle, waiter *wait, ckptd_error *error)
{
    while (is_awaited(&handle->memory)) {
        TRY(handle_pause(handle, wait, "the daemon to grant memory", error));
    }
    return CKPTD_OK;
}

ckptd_code reservation_obtain(ckptd *handle, const need *wanted, waiter *wait, ckptd_error *error)
{
    const grant *own = &handle->memory;
    /* An answer that is on its way can change the size of slot, unless it only adds slots. */
    if (wanted->size_bytes > own->slot_bytes || own->asked.size_bytes != own->slot_bytes) {
        TRY(await_answer(handle, wait, error));
    }
    if (wanted->size_bytes <= own->slot_bytes) {
        reservation_expect(handle, wanted);
        /* Whether a save can stay in memory turns on a second slot. */
        return wanted->slots > MESSAGE_USUAL_SLOTS && own->slots < MESSAGE_USUAL_SLOTS
                   ? await_answer(handle, wait, error)
                   : CKPTD_OK;
    }
    /* A job that saves in windows asks again each time, since memory may have come free. */
    ask(handle, wanted);
    TRY(await_answer(handle, wait, error));
    if (wanted->size_bytes > own->slot_bytes && own->refusal.code != CKPTD_OK) {
        *error = own->refusal;
        return error_code(error);
    }
    return CKPTD_OK;
}

void reservation_receive(ckptd *handle, uint64_t request, uint64_t slot_bytes, unsigned slots)
{
    grant *own = &handle->memory;
    const bool lacks_second = slots == 1 && slot_bytes >= own->needed_bytes;
    if (lacks_second && !own->lacks_second) {
        handle_warn(handle,
                    "%s: there is memory for only one slot of %s, so a save waits until the one "
                    "before it is durable",
                    handle->run.path, text_size(slot_bytes).text);
    }
    own->lacks_second = lacks_second;
    own->slot_bytes = slot_bytes;
    own->slots = slots;
    own->answers = request;
    own->refusal.code = CKPTD_OK;
}

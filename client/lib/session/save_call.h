/* The steps that ckptd_save, ckptd_save_file and the end of a capture share. Each begins a call,
 * describes what it saves without the lock, and has the call finished. */
#ifndef CKPTD_LIB_SESSION_SAVE_CALL_H
#define CKPTD_LIB_SESSION_SAVE_CALL_H

#include "client/lib/session/handle.h"
#include "client/lib/staging/layout.h"
#include "proto/requests.h"

typedef struct save_call {
    ckptd *handle;
    ckptd_ticket *ticket_out;
    uint64_t called_ns;
    uint64_t began_ns; /* the caller's own share included */
    uint64_t fence_ns; /* spent on the save before, whose stall it is */

    /* The description. A commit has no layout and wants no slot. */
    request_message request; /* all but where in the slot it lies */
    const save_supplier *supplier;
    save_layout layout;
    slot_request wanted;
    const char *subject; /* a file's path; NULL for a step */

    /* These are the call's until the save is accepted. */
    pending_save *save;
    device_copies copies;

    uint64_t data_offset; /* in the slot */
    ckptd_ticket ticket;  /* 0 until it is accepted */
    bool was_skipped;
} save_call;

/* After a failure there is nothing to finish. `ticket` may be NULL. */
ckptd_code save_call_begin(save_call *self, ckptd *handle, request_op op, int64_t step,
                           ckptd_ticket *ticket, ckptd_error *error);

ckptd_code save_call_fence_previous(save_call *self, ckptd_error *error);

/* Checks what the options say of the whole save, and puts that into the request. */
ckptd_code save_call_take_options(save_call *self, const ckptd_save_options *options,
                                  ckptd_error *error);

/* `described` is the result so far, with its failure in `error`. If that is CKPTD_OK, the save is
 * staged. Either way monitors are told, and all that the call holds is freed. */
ckptd_code save_call_finish(save_call *self, ckptd_code described, ckptd_error *error);

#endif

#include "client/lib/ledger/pending_save.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util/forkguard.h"
#include "common/util/size.h"
#include "common/util/state_machine.h"

#define TO(state) STATE_BIT(PENDING_##state)

/* A save that is copying is never settled, since the device or the copier still writes its slot. */
static const state_row state_rows[] = {
    [PENDING_NEW] = {"new", TO(COPYING_UNFENCED) | TO(AWAITING_FENCE) | TO(COPYING) | TO(READY)},
    [PENDING_COPYING_UNFENCED] = {"copying before its fence", TO(AWAITING_FENCE) | TO(COPYING)},
    [PENDING_AWAITING_FENCE] = {"awaiting its fence", TO(READY)},
    [PENDING_COPYING] = {"copying", TO(READY)},
    [PENDING_READY] = {"ready", TO(NO_DAEMON) | TO(SENT) | TO(SETTLED)},
    [PENDING_NO_DAEMON] = {"awaiting a daemon", TO(SENT) | TO(SETTLED)},
    [PENDING_SENT] = {"sent", TO(RESEND) | TO(RELEASED) | TO(SETTLED)},
    [PENDING_RESEND] = {"to be sent again", TO(SENT) | TO(SETTLED)},
    [PENDING_RELEASED] = {"released", TO(RESEND_AWAIT) | TO(SETTLED)},
    [PENDING_RESEND_AWAIT] = {"to be awaited again", TO(RELEASED) | TO(SETTLED)},
    [PENDING_SETTLED] = {"settled", 0},
};
static const state_machine life_cycle = {"pending save", state_rows, COUNT_OF(state_rows)};

static const state_row intent_rows[] = {
    [INTENT_WRITE] = {"write", 0},
    [INTENT_KEEP] = {"keep", STATE_BIT(INTENT_FLUSH) | STATE_BIT(INTENT_WRITE)},
    [INTENT_FLUSH] = {"flush", STATE_BIT(INTENT_FLUSH_SENT)},
    [INTENT_FLUSH_SENT] = {"flush sent", STATE_BIT(INTENT_FLUSH)},
    [INTENT_REMOVE] = {"remove", STATE_BIT(INTENT_CANCEL)},
    [INTENT_CANCEL] = {"cancel", 0},
};
static const state_machine intents = {"pending save's intent", intent_rows, COUNT_OF(intent_rows)};

static void move(pending_save *save, pending_state to)
{
    STATE_MOVE(&life_cycle, save->state, to);
}

pending_save *pending_save_create(pending_intent intent)
{
    pending_save *save = calloc(1, sizeof *save);
    if (save != NULL) {
        save->intent = intent;
        save->folder_fds[0] = save->folder_fds[1] = -1;
    }
    return save;
}

void pending_save_free(pending_save *save)
{
    if (save != NULL) {
        buffer_free(&save->message);
        buffer_free(&save->await_message);
        forkguard_close(&save->folder_fds[0]);
        forkguard_close(&save->folder_fds[1]);
        free(save->file_path);
        free(save);
    }
}

inner_path pending_save_describe(const pending_save *save)
{
    inner_path text;
    if (save->file_path != NULL) {
        snprintf(text.text, sizeof text.text, "%s", save->file_path);
    } else {
        snprintf(text.text, sizeof text.text, "step %" PRId64, save->step);
    }
    return text;
}

bool pending_save_counts(const pending_save *save)
{
    return !pending_save_is_removal(save) && !save->is_captured_file;
}

bool pending_save_is_removal(const pending_save *save)
{
    return save->intent == INTENT_REMOVE || save->intent == INTENT_CANCEL;
}

bool pending_save_is_memory_only(const pending_save *save)
{
    return save->intent == INTENT_KEEP || save->intent == INTENT_FLUSH ||
           save->intent == INTENT_FLUSH_SENT;
}

bool pending_save_is_on_device(const pending_save *save)
{
    return save->state == PENDING_COPYING_UNFENCED || save->state == PENDING_COPYING;
}

bool pending_save_awaits_fence(const pending_save *save)
{
    return save->state == PENDING_COPYING_UNFENCED || save->state == PENDING_AWAITING_FENCE;
}

bool pending_save_is_copying(const pending_save *save)
{
    return pending_save_is_on_device(save) || pending_save_awaits_fence(save);
}

bool pending_save_awaits_handover(const pending_save *save)
{
    return !pending_save_is_removal(save) &&
           (pending_save_is_copying(save) || save->state == PENDING_READY);
}

bool pending_save_was_sent(const pending_save *save)
{
    return pending_save_is_with_daemon(save) || save->state == PENDING_RESEND ||
           save->state == PENDING_RESEND_AWAIT;
}

bool pending_save_is_with_daemon(const pending_save *save)
{
    return save->state == PENDING_SENT || save->state == PENDING_RELEASED;
}

bool pending_save_is_unsendable(const pending_save *save)
{
    return !pending_save_is_with_daemon(save) &&
           (save->intent == INTENT_CANCEL || stream_window_has_ended(&save->window));
}

const buffer *pending_save_message(const pending_save *save)
{
    return save->state == PENDING_RESEND_AWAIT ? &save->await_message : &save->message;
}

void pending_save_accept(pending_save *save, bool is_on_device, bool awaits_fence)
{
    assert(save->state == PENDING_NEW);
    if (awaits_fence) {
        move(save, is_on_device ? PENDING_COPYING_UNFENCED : PENDING_AWAITING_FENCE);
    } else {
        move(save, is_on_device ? PENDING_COPYING : PENDING_READY);
    }
}

void pending_save_set_fault(pending_save *save, const ckptd_error *cause)
{
    if (save->fault.code == CKPTD_OK) {
        save->fault = *cause;
    }
}

void pending_save_leave_device(pending_save *save)
{
    assert(pending_save_is_on_device(save));
    move(save, save->state == PENDING_COPYING ? PENDING_READY : PENDING_AWAITING_FENCE);
}

void pending_save_pass_fence(pending_save *save)
{
    assert(pending_save_awaits_fence(save));
    move(save, save->state == PENDING_AWAITING_FENCE ? PENDING_READY : PENDING_COPYING);
}

void pending_save_await_daemon(pending_save *save)
{
    move(save, PENDING_NO_DAEMON);
}

void pending_save_mark_sent(pending_save *save)
{
    move(save, save->state == PENDING_RESEND_AWAIT ? PENDING_RELEASED : PENDING_SENT);
}

static struct slot *give_up_slot(pending_save *save)
{
    struct slot *used = save->slot;
    save->slot = NULL;
    return used;
}

struct slot *pending_save_release(pending_save *save)
{
    assert(save->state == PENDING_SENT && save->await_message.size > 0);
    move(save, PENDING_RELEASED);
    save->window = (stream_window){0};
    buffer_free(&save->message);
    return give_up_slot(save);
}

struct slot *pending_save_settle(pending_save *save)
{
    move(save, PENDING_SETTLED);
    return give_up_slot(save);
}

void pending_save_rewind(pending_save *save)
{
    if (save->state == PENDING_SENT) {
        move(save, PENDING_RESEND);
    } else if (save->state == PENDING_RELEASED) {
        move(save, PENDING_RESEND_AWAIT);
    }
    if (save->intent == INTENT_FLUSH_SENT) {
        pending_save_change_intent(save, INTENT_FLUSH);
    }
    stream_window_rewind(&save->window);
}

void pending_save_change_intent(pending_save *save, pending_intent to)
{
    assert(to != INTENT_WRITE || save->state == PENDING_NEW);
    STATE_MOVE(&intents, save->intent, to);
}

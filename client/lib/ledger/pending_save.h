/* A save or a removal, from its call to its outcome. Its state says where it is:
 *
 *     NEW -> COPYING_UNFENCED -> AWAITING_FENCE -> READY ---------> SENT <-> RESEND
 *                  |                                ^  |             ^ |
 *                  +-----------> COPYING -----------+  +> NO_DAEMON -+ v
 *                                                                   RELEASED <-> RESEND_AWAIT
 *
 * NEW leads straight to any of the states up to READY, and each from READY on can end in SETTLED.
 * Its intent says what the daemon is to do with it. All of it needs the lock. */
#ifndef CKPTD_LIB_LEDGER_PENDING_SAVE_H
#define CKPTD_LIB_LEDGER_PENDING_SAVE_H

#include <sys/queue.h>

#include "client/lib/ledger/stream_window.h"
#include "common/format/names.h"
#include "common/util/buffer.h"

typedef enum pending_state {
    PENDING_NEW,              /* not accepted yet, so only its caller knows of it */
    PENDING_COPYING_UNFENCED, /* device copies are under way, and its fence is still to come */
    PENDING_AWAITING_FENCE,   /* it has deferred tensors, and none is on a device any more */
    PENDING_COPYING,          /* only device copies hold it back */
    PENDING_READY,            /* to be sent for the first time */
    PENDING_NO_DAEMON,        /* the same, and the caller was told that there is no daemon */
    PENDING_SENT,
    PENDING_RESEND,       /* the daemon that had it is gone */
    PENDING_RELEASED,     /* this rank's part is written, and it has no slot any more */
    PENDING_RESEND_AWAIT, /* released, and the next daemon must be asked for the outcome */
    PENDING_SETTLED
} pending_state;

typedef enum pending_intent {
    INTENT_WRITE,
    INTENT_KEEP,       /* a memory_only save */
    INTENT_FLUSH,      /* one that is to be written after all, which the daemon has yet to hear */
    INTENT_FLUSH_SENT, /* and now has */
    INTENT_REMOVE,
    INTENT_CANCEL /* a removal behind a save that failed */
} pending_intent;

struct slot;

typedef struct pending_save {
    TAILQ_ENTRY(pending_save) link;
    pending_state state;
    pending_intent intent;
    uint64_t sequence;
    int64_t step;
    struct slot *slot; /* of which it is a user; NULL for a removal, and once it is released */
    /* A stock file has a path to show, and its folder and second folder. All are owned. */
    char *file_path;
    int folder_fds[2];
    bool is_captured_file;        /* only a part of a save, whose commit tells the outcome */
    bool is_given_up;             /* the commit of a capture that its caller has abandoned */
    uint64_t first_file_sequence; /* of a commit; 0 if its capture has no stock file */
    buffer message;
    buffer await_message; /* with several ranks: what replaces the message once it is released */
    stream_window window;
    unsigned daemons_lost; /* while it was the oldest */
    ckptd_error fault;     /* why its copy failed, or its window was aborted */
} pending_save;

/* NULL if memory ran out. The intent is to write, keep or remove. */
pending_save *pending_save_create(pending_intent intent);
/* NULL is fine. It leaves the slot alone. */
void pending_save_free(pending_save *save);

/* "step 7", or a file's path. */
inner_path pending_save_describe(const pending_save *save);

bool pending_save_is_removal(const pending_save *save);
/* Whether it counts among the saves. */
bool pending_save_counts(const pending_save *save);
bool pending_save_is_memory_only(const pending_save *save);
bool pending_save_is_on_device(const pending_save *save);
bool pending_save_awaits_fence(const pending_save *save);

/* Whether its slot is still being filled. */
bool pending_save_is_copying(const pending_save *save);
/* Whether a fence waits for it: it is a save that no daemon has had, and is not held. */
bool pending_save_awaits_handover(const pending_save *save);
/* Whether any daemon has had it. */
bool pending_save_was_sent(const pending_save *save);
/* Whether the present daemon has it. */
bool pending_save_is_with_daemon(const pending_save *save);
/* Whether no daemon has it or can be given it: it is cancelled, or its windows are gone. */
bool pending_save_is_unsendable(const pending_save *save);

/* What gives it to a daemon. */
const buffer *pending_save_message(const pending_save *save);

/* ---- What happens to it. Each aborts in a state where it cannot happen. ---- */

void pending_save_accept(pending_save *save, bool is_on_device, bool awaits_fence);

/* Records why its copy failed, unless it has a fault already. */
void pending_save_set_fault(pending_save *save, const ckptd_error *cause);

/* After the later of these two it is READY. If it has a fault then, the caller must fail it. */
void pending_save_leave_device(pending_save *save);
void pending_save_pass_fence(pending_save *save);

void pending_save_await_daemon(pending_save *save);
void pending_save_mark_sent(pending_save *save);

/* Returns the slot, for the caller to release. */
struct slot *pending_save_release(pending_save *save);
struct slot *pending_save_settle(pending_save *save);

/* The daemon is gone, with all that it was told. This can happen in any state. */
void pending_save_rewind(pending_save *save);

/* Only a new save can go from keep to write. */
void pending_save_change_intent(pending_save *save, pending_intent to);

#endif

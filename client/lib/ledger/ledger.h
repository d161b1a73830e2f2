/* The fate of every accepted save and removal. All of it needs the handle's mutex. */
#ifndef CKPTD_LIB_LEDGER_LEDGER_H
#define CKPTD_LIB_LEDGER_LEDGER_H

#include <sys/queue.h>

#include "client/lib/cuda/paced_copy.h"
#include "client/lib/slots/slot.h"
#include "common/util/buffer.h"

/*  COPYING -> READY <-> SENT      back to READY when the connection is lost
 *     any of them -> settled      durable, superseded or failed; the slot is free again */
typedef enum pending_stage { PENDING_COPYING, PENDING_READY, PENDING_SENT } pending_stage;

/* The course of a save in windows. Offsets count as if the slot held all the data. */
typedef struct window {
    uint64_t ring_bytes; /* 0 for any other save */
    uint64_t data_bytes;
    bool is_fed;      /* the save call has not returned, so the tensors can still be read */
    unsigned attempt; /* the rest starts afresh with each daemon */
    bool is_open;     /* the daemon has said that it takes data */
    uint64_t filled_bytes;
    uint64_t told_bytes;
    uint64_t consumed_bytes;
    bool given_up;
} window;

typedef struct pending {
    TAILQ_ENTRY(pending) link;
    uint64_t sequence;
    int64_t step;
    slot *place; /* NULL for a removal, and once the daemon has released it */
    buffer message;
    buffer await_message; /* with several ranks: what replaces it then */
    pending_stage stage;
    bool was_sent;
    bool is_held;          /* the caller was warned that there is no daemon to take it */
    unsigned daemons_lost; /* while this save was the oldest */
    bool reported;         /* the caller knows already that it will fail */
    window ring;
    ckptd_error unfed; /* why the call ended before the last window */

    /* While it is copying. */
    cuda_batch *copies; /* until they have landed */
    cuda_pacer *pacer;  /* of its deferred device tensors, until they have */
    bool awaits_fence;
    bool is_hurried;   /* a fence is waiting, so pacing would help nobody */
    ckptd_error fault; /* it fails with this, once its tensors are no longer read */

    bool memory_only;
    bool flush_wanted;
    bool flush_sent;

    bool is_removal;
    bool cancelled;
} pending;

static inline bool pending_is_on_device(const pending *save)
{
    return save->copies != NULL || save->pacer != NULL;
}

typedef struct failed_save {
    uint64_t sequence;
    int64_t step;
    bool is_removal;
    ckptd_code code;
    char *message; /* NULL for old ones, and if memory ran out */
    bool reported;
} failed_save;

typedef struct sequence_range {
    uint64_t first;
    uint64_t last;
} sequence_range;

/* The arrays have room for the outcome of all that is unsettled. */
typedef struct ledger {
    TAILQ_HEAD(, pending) unsettled; /* in order of sequence */
    uint64_t last_sequence;
    ARRAY(failed_save) failures;
    size_t unreported;
    ARRAY(sequence_range) superseded;
} ledger;

size_t ledger_count(const ledger *saves);

/* Makes sure that the outcome of one more can be recorded. */
ckptd_code ledger_make_room(ledger *saves, ckptd_error *error);

/* Takes ownership of one whose sequence is last_sequence + 1. */
void ledger_accept(ckptd *handle, pending *save);

/* NULL if it is settled. */
pending *ledger_find(const ledger *saves, uint64_t sequence);

/* The oldest save whose device copies have not all landed, or NULL. */
pending *ledger_find_on_device(const ledger *saves);

/* Asks for the newest save to be written out, if it is memory_only and no later than `last`. */
void ledger_flush(ckptd *handle, uint64_t last);

/* This rank's part is written, and only the outcome is still to come. */
void ledger_release(ckptd *handle, pending *save);

/* These free the save and its slot. `cause` is NULL for success. A failed save cancels the removals
 * behind it. */
void ledger_settle(ckptd *handle, pending *save, const ckptd_error *cause);
void ledger_supersede(ckptd *handle, pending *save);

ckptd_state ledger_state(const ledger *saves, uint64_t sequence);
bool ledger_has_unreported_save(const ledger *saves);

/* The failure of a settled save, or CKPTD_OK. Either call marks what it returns as reported. */
ckptd_code ledger_report(ledger *saves, uint64_t sequence, ckptd_error *error);
/* The oldest failure that was not reported, with the steps of later ones. */
ckptd_code ledger_report_all(ledger *saves, ckptd_error *error);

void ledger_free(ledger *saves);
void pending_free(pending *save);

#endif

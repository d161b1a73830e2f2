/* The fate of every accepted save. All of it needs the handle's mutex. */
#ifndef CKPTD_LIB_LEDGER_H
#define CKPTD_LIB_LEDGER_H

#include <sys/queue.h>

#include "client/lib/slot.h"
#include "proto/base/buffer.h"

/*  COPYING -> READY <-> SENT      back to READY when the connection is lost
 *     any of them -> settled      durable or failed; the slot is free again   */
typedef enum pending_stage { PENDING_COPYING, PENDING_READY, PENDING_SENT } pending_stage;

typedef struct pending {
    TAILQ_ENTRY(pending) link;
    uint64_t sequence;
    int64_t step;
    slot *place;
    buffer message;
    cuda_batch *copies; /* until the handover thread takes them */
    pending_stage stage;
    bool was_sent;
    unsigned daemons_lost; /* while this save was the oldest */
} pending;

typedef struct failed_save {
    uint64_t sequence;
    int64_t step;
    ckptd_code code;
    char *message; /* NULL for old ones, and if memory ran out */
    bool reported;
} failed_save;

typedef struct ledger {
    TAILQ_HEAD(, pending) unsettled; /* in order of sequence */
    uint64_t last_sequence;
    ARRAY(failed_save) failures; /* with room for every unsettled save */
    size_t unreported;
} ledger;

/* Makes sure that one more save's failure can be recorded. */
ckptd_code ledger_make_room(ledger *saves, ckptd_error *error);

/* Takes ownership of a save whose sequence is last_sequence + 1. */
void ledger_accept(ckptd *handle, pending *save);

/* NULL if it is settled. */
pending *ledger_find(const ledger *saves, uint64_t sequence);

/* Frees the save and its slot. `cause` is NULL for a durable one. */
void ledger_settle(ckptd *handle, pending *save, const ckptd_error *cause);

ckptd_state ledger_state(const ledger *saves, uint64_t sequence);

/* The failure of a settled save, or CKPTD_OK. Either call marks what it returns as reported. */
ckptd_code ledger_report(ledger *saves, uint64_t sequence, ckptd_error *error);
/* The oldest failure that was not reported, with the number of later ones. */
ckptd_code ledger_report_all(ledger *saves, ckptd_error *error);

void ledger_free(ledger *saves);
void pending_free(pending *save);

#endif

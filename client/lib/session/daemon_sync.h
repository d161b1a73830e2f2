/* Keeps the daemon in step with the ledger and the slot pool. It owns the connection, and is the
 * only module that uses all three: it turns what the other two need into requests, and the daemon's
 * replies and events into changes of them. All but init, locate, start and stop need the lock. */
#ifndef CKPTD_LIB_SESSION_DAEMON_SYNC_H
#define CKPTD_LIB_SESSION_DAEMON_SYNC_H

#include "client/lib/ledger/ledger.h"
#include "client/lib/ledger/trainer_report.h"
#include "client/lib/session/open_run.h"
#include "client/lib/slots/slot_pool.h"
#include "client/lib/transport/connection.h"

/* What the present daemon has been sent. It starts from zero with each connection. */
typedef struct sent_state {
    bool open;
    bool close;
    bool awaits_report_reply;
    uint64_t outgoing_sequence; /* of the save that is part of the way out, or 0 */
    uint64_t reserve_number;    /* of the reservation's request that awaits its reply, or 0 */
    slot_request reserve;       /* what that was */
    slot_request counted;       /* the slots that the daemon counts for this job */
    uint64_t pruning_after;     /* the durable save after which it is pruning now, or 0 */
} sent_state;

typedef struct daemon_sync {
    handle_sync *sync;
    const open_run *run;
    ledger *saves;
    slot_pool *pool;
    trainer_report *report;

    connection conn;
    sent_state sent;
    /* From the durable saves. */
    uint64_t last_raw_bytes;
    uint64_t last_stored_bytes;
    uint64_t nan_saves;
} daemon_sync;

/* It borrows the parts. Whatever follows, daemon_sync_stop must too. */
void daemon_sync_init(daemon_sync *self, handle_sync *sync, const open_run *run, ledger *saves,
                      slot_pool *pool, trainer_report *report);

/* These six are as in connection.h. The run must be open before the start. */
ckptd_code daemon_sync_locate(daemon_sync *self, const char *socket_path, const char *daemon_path,
                              ckptd_error *error);
ckptd_code daemon_sync_start(daemon_sync *self, ckptd_error *error);
void daemon_sync_stop(daemon_sync *self);
void daemon_sync_wake(daemon_sync *self);
ckptd_code daemon_sync_ensure(daemon_sync *self, uint64_t patience_ms, ckptd_error *error);
void daemon_sync_leave(daemon_sync *self, const ckptd_hooks *hooks);

/* Enters a save or a removal in the ledger, which owns it then, and has it sent in its turn. */
void daemon_sync_submit(daemon_sync *self, pending_save *save, bool is_on_device,
                        bool awaits_fence);

/* For a save that has just left its device or passed its fence. If nothing holds it back any more,
 * it is sent, or if it has a fault, failed and freed. */
void daemon_sync_advance(daemon_sync *self, pending_save *save);

/* Waits until the daemon has a save that is copied, or until no daemon proves to be there. */
ckptd_code daemon_sync_await_sent(daemon_sync *self, uint64_t sequence, waiter *wait,
                                  ckptd_error *error);

/* Has the newest save written, if it is kept in memory and no later than `last`. */
void daemon_sync_flush(daemon_sync *self, uint64_t last);

/* The trainer's report may have news. That is no reason to look for a daemon. */
void daemon_sync_offer_report(daemon_sync *self);

/* Appends to a timeout's message what is behind, and what is known of the daemon. */
void daemon_sync_explain(const daemon_sync *self, ckptd_error *error);

/* Sets the fields that come from the daemon. */
void daemon_sync_fill_stats(const daemon_sync *self, ckptd_stats *stats);

#endif

/* The fate of every accepted save and removal. It only keeps the record: it never waits, wakes a
 * thread or touches a slot. All of it needs the lock, and a pending save that was looked up may be
 * gone once that is released. */
#ifndef CKPTD_LIB_LEDGER_LEDGER_H
#define CKPTD_LIB_LEDGER_LEDGER_H

#include "client/lib/ledger/outcomes.h"
#include "client/lib/ledger/pending_save.h"

typedef struct ledger {
    TAILQ_HEAD(, pending_save) unsettled; /* in order of sequence */
    outcomes settled;                     /* with room for all that is unsettled */
    uint64_t last_sequence;
    uint64_t held_from;   /* the sequence from which nothing is sent yet, or 0 */
    uint64_t steps_below; /* above the step of every save accepted */
    /* Removals do not count. */
    uint64_t saves_accepted;
    uint64_t saves_durable;
    uint64_t saves_failed;
    uint64_t saves_superseded;
} ledger;

void ledger_init(ledger *self);
void ledger_free(ledger *self);

/* Makes sure that the outcome of one more can be recorded. */
ckptd_code ledger_make_room(ledger *self, ckptd_error *error);

/* Takes ownership of a new one whose sequence is last_sequence + 1. */
void ledger_accept(ledger *self, pending_save *save, bool is_on_device, bool awaits_fence);

/* A capture's files are held back until something else is accepted, such as its commit, or this is
 * called. Writing the first would take CPU time from the copying of the next. True if any was held.
 */
bool ledger_end_hold(ledger *self);

/* Has the newest save written, if it is kept in memory and no later than `last`. True if the daemon
 * must now be told so. */
bool ledger_flush(ledger *self, uint64_t last);

/* The daemon is gone, so the next one must be told everything again. */
void ledger_rewind(ledger *self);

/* ---- Outcomes. Each frees the save, and returns its slot, if any, for the caller to release. */

struct slot *ledger_succeed(ledger *self, pending_save *save);
struct slot *ledger_supersede(ledger *self, pending_save *save);

/* A failed save cancels the removals behind it. A failure that `was_cancelled` is not reported
 * unless it is asked for: the news is the failure that caused it. */
struct slot *ledger_fail(ledger *self, pending_save *save, const ckptd_error *cause,
                         bool was_cancelled);

/* ---- Questions. Those that look for a pending save give the oldest, or NULL. ---- */

size_t ledger_count(const ledger *self);
ckptd_state ledger_state(const ledger *self, uint64_t sequence);

pending_save *ledger_oldest(const ledger *self);
pending_save *ledger_find(const ledger *self, uint64_t sequence);
pending_save *ledger_find_if(const ledger *self, bool (*test)(const pending_save *save));

/* One with something to tell the daemon: itself, a flush, or news of its window. All goes out in
 * order, so a save that is still copying holds back what is behind it. */
pending_save *ledger_next_to_send(const ledger *self);

/* Whether a save in memory has been overtaken by another, so that its slot comes free as soon as
 * the daemon hears of that. */
bool ledger_has_overtaken_save(const ledger *self);

/* Whether all up to `last` are settled. With `may_stay_in_memory`, the newest save need not be if
 * a daemon was given it to keep. */
bool ledger_is_done(const ledger *self, uint64_t last, bool may_stay_in_memory);

#endif

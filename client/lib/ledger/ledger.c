/* A save enters at the end of the list, goes to the daemon once all before it have, and leaves with
 * its outcome. Outcomes need not come in order, since a save in memory stays while others pass.
 *
 * When something fails:
 * - The daemon goes. The list is rewound, and sent again from its start.
 * - A save fails. It is kept among the outcomes until a call reports it, and the removals behind it
 *   are cancelled, since they might take the last good checkpoint.
 * - Memory runs out. Room for the outcome is made before a save is accepted, so none is lost. */
#include "client/lib/ledger/ledger.h"

#include <assert.h>
#include <string.h>

#include "proto/message.h"

#include "common/util/size.h"

void ledger_init(ledger *self)
{
    *self = (ledger){0};
    TAILQ_INIT(&self->unsettled);
}

void ledger_free(ledger *self)
{
    for (pending_save *save = ledger_oldest(self); save != NULL;) {
        pending_save *next = TAILQ_NEXT(save, link);
        pending_save_free(save);
        save = next;
    }
    outcomes_free(&self->settled);
}

ckptd_code ledger_make_room(ledger *self, ckptd_error *error)
{
    return outcomes_make_room(&self->settled, ledger_count(self), error);
}

void ledger_accept(ledger *self, pending_save *save, bool is_on_device, bool awaits_fence)
{
    assert(save->sequence == self->last_sequence + 1);
    pending_save_accept(save, is_on_device, awaits_fence);
    TAILQ_INSERT_TAIL(&self->unsettled, save, link);
    self->last_sequence = save->sequence;
    if (!save->is_captured_file) {
        self->held_from = 0;
    } else if (self->held_from == 0) {
        self->held_from = save->sequence;
    }
    if (pending_save_counts(save)) {
        self->saves_accepted++;
        self->steps_below = size_max(self->steps_below, (uint64_t)save->step + 1);
    }
}

bool ledger_end_hold(ledger *self)
{
    const bool was_held = self->held_from != 0;
    self->held_from = 0;
    return was_held;
}

static pending_save *newest_save(const ledger *self)
{
    pending_save *newest = NULL;
    pending_save *each = NULL;
    TAILQ_FOREACH (each, &self->unsettled, link) {
        if (pending_save_counts(each)) {
            newest = each;
        }
    }
    return newest;
}

bool ledger_flush(ledger *self, uint64_t last)
{
    pending_save *newest = newest_save(self);
    if (newest == NULL || newest->intent != INTENT_KEEP || newest->sequence > last) {
        return false;
    }
    pending_save_change_intent(newest, INTENT_FLUSH);
    return true;
}

void ledger_rewind(ledger *self)
{
    pending_save *each = NULL;
    TAILQ_FOREACH (each, &self->unsettled, link) {
        pending_save_rewind(each);
    }
}

static struct slot *settle(ledger *self, pending_save *save)
{
    struct slot *used = pending_save_settle(save);
    TAILQ_REMOVE(&self->unsettled, save, link);
    pending_save_free(save);
    return used;
}

struct slot *ledger_succeed(ledger *self, pending_save *save)
{
    assert(pending_save_is_with_daemon(save));
    self->saves_durable += pending_save_counts(save);
    return settle(self, save);
}

struct slot *ledger_supersede(ledger *self, pending_save *save)
{
    assert(pending_save_is_with_daemon(save) && pending_save_is_memory_only(save));
    outcomes_add_superseded(&self->settled, save->sequence);
    self->saves_superseded++;
    return settle(self, save);
}

/* The daemon does not know why a file never reached it, as after a failed copy. */
static ckptd_error with_cause_of_file(const ledger *self, const pending_save *save,
                                      const ckptd_error *cause)
{
    ckptd_error first;
    if (save->first_file_sequence == 0 || strstr(cause->message, MESSAGE_FILE_MISSING) == NULL ||
        outcomes_find_failed_file(&self->settled, save->first_file_sequence, save->sequence,
                                  &first) == CKPTD_OK) {
        return *cause;
    }
    error_format_prefix(&first, "%s", cause->message);
    return first;
}

struct slot *ledger_fail(ledger *self, pending_save *save, const ckptd_error *cause,
                         bool was_cancelled)
{
    const failed_save failed = {
        .sequence = save->sequence,
        .step = save->step,
        .is_removal = pending_save_is_removal(save),
        .is_file = save->file_path != NULL,
        /* The call that aborted a window has returned the failure already. */
        .reported = was_cancelled || save->is_captured_file || save->is_given_up ||
                    stream_window_is_aborted(&save->window)};
    const ckptd_error failure = with_cause_of_file(self, save, cause);
    outcomes_add_failure(&self->settled, failed, &failure);
    if (pending_save_counts(save)) {
        self->saves_failed++;
        for (pending_save *later = save; (later = TAILQ_NEXT(later, link)) != NULL;) {
            if (later->intent == INTENT_REMOVE) {
                pending_save_change_intent(later, INTENT_CANCEL);
            }
        }
    }
    return settle(self, save);
}

size_t ledger_count(const ledger *self)
{
    size_t count = 0;
    const pending_save *each = NULL;
    TAILQ_FOREACH (each, &self->unsettled, link) {
        count++;
    }
    return count;
}

ckptd_state ledger_state(const ledger *self, uint64_t sequence)
{
    if (sequence == 0 || sequence > self->last_sequence) {
        return CKPTD_UNKNOWN;
    }
    const pending_save *save = ledger_find(self, sequence);
    if (save == NULL) {
        return outcomes_state(&self->settled, sequence);
    }
    return pending_save_was_sent(save) ? CKPTD_STAGED : CKPTD_ACCEPTED;
}

pending_save *ledger_oldest(const ledger *self)
{
    return TAILQ_FIRST(&self->unsettled);
}

pending_save *ledger_find(const ledger *self, uint64_t sequence)
{
    pending_save *each = ledger_oldest(self);
    while (each != NULL && each->sequence != sequence) {
        each = TAILQ_NEXT(each, link);
    }
    return each;
}

pending_save *ledger_find_if(const ledger *self, bool (*test)(const pending_save *save))
{
    pending_save *each = ledger_oldest(self);
    while (each != NULL && !test(each)) {
        each = TAILQ_NEXT(each, link);
    }
    return each;
}

static bool has_news(const pending_save *save)
{
    if (!pending_save_is_with_daemon(save)) {
        return !pending_save_is_unsendable(save);
    }
    return save->intent == INTENT_FLUSH || stream_window_has_news(&save->window);
}

pending_save *ledger_next_to_send(const ledger *self)
{
    pending_save *next = ledger_find_if(self, has_news);
    if (next == NULL || pending_save_is_copying(next)) {
        return NULL;
    }
    return self->held_from != 0 && next->sequence >= self->held_from ? NULL : next;
}

bool ledger_has_overtaken_save(const ledger *self)
{
    bool has_kept_save = false;
    const pending_save *each = NULL;
    TAILQ_FOREACH (each, &self->unsettled, link) {
        if (has_kept_save && pending_save_is_memory_only(each)) {
            return true;
        }
        has_kept_save |= each->intent == INTENT_KEEP;
    }
    return false;
}

bool ledger_is_done(const ledger *self, uint64_t last, bool may_stay_in_memory)
{
    const pending_save *each = NULL;
    TAILQ_FOREACH (each, &self->unsettled, link) {
        /* One in memory that is not the newest is about to be superseded. */
        const bool stays = may_stay_in_memory && each->intent == INTENT_KEEP &&
                           pending_save_was_sent(each) && each == newest_save(self);
        if (!stays) {
            return each->sequence > last;
        }
    }
    return true;
}

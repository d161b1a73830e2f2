#include "client/lib/ledger.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/handle.h"

/* A disk that stays full fails every save of a long run, and only the newest keep their text. */
enum { KEPT_MESSAGES = 64 };

ckptd_code ledger_make_room(ledger *saves, ckptd_error *error)
{
    return array_make_room(&saves->failures.items, saves->failures.count + MESSAGE_MAX_SLOTS,
                           &saves->failures.capacity, sizeof(failed_save))
               ? CKPTD_OK
               : error_no_memory(error);
}

void ledger_accept(ckptd *handle, pending *save)
{
    TAILQ_INSERT_TAIL(&handle->saves.unsettled, save, link);
    handle->saves.last_sequence = save->sequence;
    handle->stats.saves_accepted++;
    handle_advanced(handle);
}

pending *ledger_find(const ledger *saves, uint64_t sequence)
{
    pending *each = NULL;
    TAILQ_FOREACH (each, &saves->unsettled, link) {
        if (each->sequence == sequence) {
            return each;
        }
    }
    return NULL;
}

static void record_failure(ledger *saves, const pending *save, const ckptd_error *cause)
{
    saves->failures.items[saves->failures.count++] =
        (failed_save){save->sequence, save->step, cause->code, strdup(cause->message), false};
    saves->unreported++;
    if (saves->failures.count > KEPT_MESSAGES) {
        failed_save *old = &saves->failures.items[saves->failures.count - KEPT_MESSAGES - 1];
        free(old->message);
        old->message = NULL;
    }
}

void ledger_settle(ckptd *handle, pending *save, const ckptd_error *cause)
{
    if (cause == NULL) {
        handle->stats.saves_durable++;
    } else {
        handle->stats.saves_failed++;
        record_failure(&handle->saves, save, cause);
    }
    TAILQ_REMOVE(&handle->saves.unsettled, save, link);
    keeper_give_back(handle, save->place);
    pending_free(save);
    handle_advanced(handle);
}

static failed_save *find_failure(const ledger *saves, uint64_t sequence)
{
    for (size_t i = saves->failures.count; i-- > 0;) {
        if (saves->failures.items[i].sequence == sequence) {
            return &saves->failures.items[i];
        }
    }
    return NULL;
}

ckptd_state ledger_state(const ledger *saves, uint64_t sequence)
{
    if (sequence == 0 || sequence > saves->last_sequence) {
        return CKPTD_UNKNOWN;
    }
    const pending *save = ledger_find(saves, sequence);
    if (save != NULL) {
        return save->was_sent ? CKPTD_STAGED : CKPTD_ACCEPTED;
    }
    return find_failure(saves, sequence) != NULL ? CKPTD_FAILED : CKPTD_DURABLE;
}

static ckptd_code report(ledger *saves, failed_save *failed, ckptd_error *error)
{
    saves->unreported -= !failed->reported;
    failed->reported = true;
    return failed->message != NULL
               ? error_set(error, failed->code, "%s", failed->message)
               : error_set(error, failed->code, "saving step %" PRId64 " failed: %s", failed->step,
                           ckptd_code_name(failed->code));
}

ckptd_code ledger_report(ledger *saves, uint64_t sequence, ckptd_error *error)
{
    failed_save *failed = find_failure(saves, sequence);
    return failed == NULL ? CKPTD_OK : report(saves, failed, error);
}

ckptd_code ledger_report_all(ledger *saves, ckptd_error *error)
{
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; saves->unreported > 0; i++) {
        failed_save *failed = &saves->failures.items[i];
        ckptd_error later;
        if (!failed->reported && code == CKPTD_OK) {
            code = report(saves, failed, error);
        } else if (!failed->reported && report(saves, failed, &later) != CKPTD_OK) {
            error_format_suffix(error, "; step %" PRId64 " failed too (%s)", failed->step,
                                ckptd_code_name(later.code));
        }
    }
    return code;
}

void pending_free(pending *save)
{
    if (save != NULL) {
        buffer_free(&save->message);
        free(save);
    }
}

void ledger_free(ledger *saves)
{
    for (pending *save = TAILQ_FIRST(&saves->unsettled); save != NULL;) {
        pending *next = TAILQ_NEXT(save, link);
        pending_free(save);
        save = next;
    }
    for (size_t i = 0; i < saves->failures.count; i++) {
        free(saves->failures.items[i].message);
    }
    free(saves->failures.items);
}

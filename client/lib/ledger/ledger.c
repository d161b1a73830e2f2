#include "client/lib/ledger/ledger.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/session/handle.h"

/* A disk that stays full fails every save of a long run, and only the newest keep their text. */
enum { KEPT_MESSAGES = 64 };

size_t ledger_count(const ledger *saves)
{
    size_t count = 0;
    const pending *each = NULL;
    TAILQ_FOREACH (each, &saves->unsettled, link) {
        count++;
    }
    return count;
}

ckptd_code ledger_make_room(ledger *saves, ckptd_error *error)
{
    const size_t count = ledger_count(saves);
    return array_make_room(&saves->failures.items, saves->failures.count + count,
                           &saves->failures.capacity, sizeof(failed_save)) &&
                   array_make_room(&saves->superseded.items, saves->superseded.count + count,
                                   &saves->superseded.capacity, sizeof(sequence_range))
               ? CKPTD_OK
               : error_no_memory(error);
}

void ledger_accept(ckptd *handle, pending *save)
{
    TAILQ_INSERT_TAIL(&handle->saves.unsettled, save, link);
    handle->saves.last_sequence = save->sequence;
    handle->stats.saves_accepted += !save->is_removal;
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

pending *ledger_find_on_device(const ledger *saves)
{
    pending *each = NULL;
    TAILQ_FOREACH (each, &saves->unsettled, link) {
        if (pending_is_on_device(each)) {
            return each;
        }
    }
    return NULL;
}

void ledger_flush(ckptd *handle, uint64_t last)
{
    pending *newest = NULL;
    pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        newest = each->is_removal ? newest : each;
    }
    if (newest != NULL && newest->memory_only && !newest->flush_wanted &&
        newest->sequence <= last) {
        newest->flush_wanted = true;
        connection_wake(handle);
    }
}

static void record_failure(ledger *saves, const pending *save, const ckptd_error *cause)
{
    /* The failure that cancelled a removal is the news, not the removal's own. */
    const bool reported = save->reported || save->cancelled;
    saves->failures.items[saves->failures.count++] =
        (failed_save){save->sequence,         save->step, save->is_removal, cause->code,
                      strdup(cause->message), reported};
    saves->unreported += !reported;
    if (saves->failures.count > KEPT_MESSAGES) {
        failed_save *old = &saves->failures.items[saves->failures.count - KEPT_MESSAGES - 1];
        free(old->message);
        old->message = NULL;
    }
}

void ledger_release(ckptd *handle, pending *save)
{
    slot_pool_give_back(handle, save->place);
    save->place = NULL;
    save->ring = (window){0};
    buffer_free(&save->message);
    save->message = save->await_message;
    save->await_message = (buffer){0};
}

static void forget(ckptd *handle, pending *save)
{
    TAILQ_REMOVE(&handle->saves.unsettled, save, link);
    if (save->place != NULL) {
        slot_pool_give_back(handle, save->place);
    }
    pending_free(save);
    handle_advanced(handle);
}

void ledger_settle(ckptd *handle, pending *save, const ckptd_error *cause)
{
    if (cause != NULL) {
        record_failure(&handle->saves, save, cause);
    }
    if (!save->is_removal && cause == NULL) {
        handle->stats.saves_durable++;
    } else if (!save->is_removal) {
        handle->stats.saves_failed++;
        for (pending *later = save; (later = TAILQ_NEXT(later, link)) != NULL;) {
            later->cancelled = later->is_removal;
        }
    }
    forget(handle, save);
}

void ledger_supersede(ckptd *handle, pending *save)
{
    ledger *saves = &handle->saves;
    const size_t count = saves->superseded.count;
    if (count > 0 && saves->superseded.items[count - 1].last + 1 == save->sequence) {
        saves->superseded.items[count - 1].last++;
    } else {
        saves->superseded.items[saves->superseded.count++] =
            (sequence_range){save->sequence, save->sequence};
    }
    handle->stats.saves_superseded++;
    forget(handle, save);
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
    for (size_t i = saves->superseded.count; i-- > 0;) {
        if (sequence >= saves->superseded.items[i].first &&
            sequence <= saves->superseded.items[i].last) {
            return CKPTD_SUPERSEDED;
        }
    }
    return find_failure(saves, sequence) != NULL ? CKPTD_FAILED : CKPTD_DURABLE;
}

bool ledger_has_unreported_save(const ledger *saves)
{
    for (size_t i = 0; saves->unreported > 0 && i < saves->failures.count; i++) {
        if (!saves->failures.items[i].reported && !saves->failures.items[i].is_removal) {
            return true;
        }
    }
    return false;
}

static short_name describe(const failed_save *failed)
{
    short_name name = {"a removal"};
    if (!failed->is_removal) {
        snprintf(name.text, sizeof name.text, "step %" PRId64, failed->step);
    }
    return name;
}

static ckptd_code report(ledger *saves, failed_save *failed, ckptd_error *error)
{
    saves->unreported -= !failed->reported;
    failed->reported = true;
    return failed->message != NULL
               ? error_set(error, failed->code, "%s", failed->message)
               : error_set(error, failed->code, "%s failed: %s", describe(failed).text,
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
            error_format_suffix(error, "; %s failed too (%s)", describe(failed).text,
                                ckptd_code_name(later.code));
        }
    }
    return code;
}

void pending_free(pending *save)
{
    if (save != NULL) {
        buffer_free(&save->message);
        buffer_free(&save->await_message);
        cuda_pacer_free(save->pacer);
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
    free(saves->superseded.items);
}

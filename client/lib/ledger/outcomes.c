#include "client/lib/ledger/outcomes.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A disk that stays full fails every save of a long run, and only the newest keep their text. */
enum { KEPT_MESSAGES = 64 };

ckptd_code outcomes_make_room(outcomes *self, size_t count, ckptd_error *error)
{
    if (!array_make_room(&self->failures.items, self->failures.count + count,
                         &self->failures.capacity, sizeof(failed_save)) ||
        !array_make_room(&self->superseded.items, self->superseded.count + count,
                         &self->superseded.capacity, sizeof(sequence_range))) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

void outcomes_add_failure(outcomes *self, failed_save failed, const ckptd_error *cause)
{
    assert(self->failures.count < self->failures.capacity);
    failed.code = cause->code;
    failed.message = strdup(cause->message);
    self->failures.items[self->failures.count++] = failed;
    self->unreported += !failed.reported;
    if (self->failures.count > KEPT_MESSAGES) {
        failed_save *old = &self->failures.items[self->failures.count - KEPT_MESSAGES - 1];
        free(old->message);
        old->message = NULL;
    }
}

void outcomes_add_superseded(outcomes *self, uint64_t sequence)
{
    const size_t count = self->superseded.count;
    if (count > 0 && self->superseded.items[count - 1].last + 1 == sequence) {
        self->superseded.items[count - 1].last++;
        return;
    }
    assert(count < self->superseded.capacity);
    self->superseded.items[self->superseded.count++] = (sequence_range){sequence, sequence};
}

static failed_save *find_failure(const outcomes *self, uint64_t sequence)
{
    for (size_t i = self->failures.count; i-- > 0;) {
        if (self->failures.items[i].sequence == sequence) {
            return &self->failures.items[i];
        }
    }
    return NULL;
}

ckptd_state outcomes_state(const outcomes *self, uint64_t sequence)
{
    for (size_t i = self->superseded.count; i-- > 0;) {
        const sequence_range *range = &self->superseded.items[i];
        if (sequence >= range->first && sequence <= range->last) {
            return CKPTD_SUPERSEDED;
        }
    }
    return find_failure(self, sequence) != NULL ? CKPTD_FAILED : CKPTD_DURABLE;
}

bool outcomes_has_unreported_save(const outcomes *self)
{
    for (size_t i = 0; self->unreported > 0 && i < self->failures.count; i++) {
        if (!self->failures.items[i].reported && !self->failures.items[i].is_removal) {
            return true;
        }
    }
    return false;
}

typedef struct failure_name {
    char text[32];
} failure_name;

static failure_name name_of(const failed_save *failed)
{
    if (failed->is_removal) {
        return (failure_name){"a removal"};
    }
    failure_name name = {"a file"};
    if (!failed->is_file) {
        snprintf(name.text, sizeof name.text, "step %" PRId64, failed->step);
    }
    return name;
}

static void mark_reported(outcomes *self, failed_save *failed)
{
    self->unreported -= !failed->reported;
    failed->reported = true;
}

static ckptd_code to_error(const failed_save *failed, ckptd_error *error)
{
    if (failed->message == NULL) {
        return error_set(error, failed->code, "%s failed: %s", name_of(failed).text,
                         ckptd_code_name(failed->code));
    }
    return error_set(error, failed->code, "%s", failed->message);
}

ckptd_code outcomes_find_failed_file(const outcomes *self, uint64_t first, uint64_t end,
                                     ckptd_error *error)
{
    for (size_t i = 0; i < self->failures.count; i++) {
        const failed_save *failed = &self->failures.items[i];
        if (failed->is_file && failed->sequence >= first && failed->sequence < end) {
            return to_error(failed, error);
        }
    }
    return CKPTD_OK;
}

ckptd_code outcomes_report(outcomes *self, uint64_t sequence, ckptd_error *error)
{
    failed_save *failed = find_failure(self, sequence);
    if (failed == NULL) {
        return CKPTD_OK;
    }
    mark_reported(self, failed);
    return to_error(failed, error);
}

ckptd_code outcomes_report_all(outcomes *self, ckptd_error *error)
{
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; self->unreported > 0; i++) {
        assert(i < self->failures.count);
        failed_save *failed = &self->failures.items[i];
        if (failed->reported) {
            continue;
        }
        mark_reported(self, failed);
        if (code == CKPTD_OK) {
            code = to_error(failed, error);
        } else if (failed->is_file && failed->message != NULL) {
            error_format_suffix(error, "; %s", failed->message);
        } else {
            error_format_suffix(error, "; %s failed too (%s)", name_of(failed).text,
                                ckptd_code_name(failed->code));
        }
    }
    return code;
}

void outcomes_free(outcomes *self)
{
    for (size_t i = 0; i < self->failures.count; i++) {
        free(self->failures.items[i].message);
    }
    free(self->failures.items);
    free(self->superseded.items);
}

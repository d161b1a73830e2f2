/* What became of the saves and removals that are settled. Only failed and superseded ones take
 * memory: any other is durable. */
#ifndef CKPTD_LIB_LEDGER_OUTCOMES_H
#define CKPTD_LIB_LEDGER_OUTCOMES_H

#include "common/util/buffer.h"

typedef struct failed_save {
    uint64_t sequence;
    int64_t step;
    bool is_file;
    bool is_removal;
    bool reported; /* to the caller */
    ckptd_code code;
    char *message; /* NULL for old ones, and if memory ran out */
} failed_save;

typedef struct sequence_range {
    uint64_t first;
    uint64_t last;
} sequence_range;

/* Zeroed, it is empty. */
typedef struct outcomes {
    ARRAY(failed_save) failures;
    size_t unreported;
    ARRAY(sequence_range) superseded;
} outcomes;

/* Makes sure that count + 1 more can be added, so that adding one never fails. */
ckptd_code outcomes_make_room(outcomes *self, size_t count, ckptd_error *error);

/* It takes the code and the message from `cause`. */
void outcomes_add_failure(outcomes *self, failed_save failed, const ckptd_error *cause);
void outcomes_add_superseded(outcomes *self, uint64_t sequence);

/* For one that is settled. */
ckptd_state outcomes_state(const outcomes *self, uint64_t sequence);

/* The first failure of a file from that sequence on and before `end`, or CKPTD_OK. */
ckptd_code outcomes_find_failed_file(const outcomes *self, uint64_t first, uint64_t end,
                                     ckptd_error *error);

/* Removals do not count. */
bool outcomes_has_unreported_save(const outcomes *self);

/* The failure of a settled save, or CKPTD_OK. Either call marks what it returns as reported. */
ckptd_code outcomes_report(outcomes *self, uint64_t sequence, ckptd_error *error);
/* The oldest failure that was not reported, with the steps of later ones. */
ckptd_code outcomes_report_all(outcomes *self, ckptd_error *error);

void outcomes_free(outcomes *self);

#endif

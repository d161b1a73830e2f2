/* Which checkpoint of a source the read options mean, as a function of its listing. */
#ifndef CKPTD_READER_SELECTION_H
#define CKPTD_READER_SELECTION_H

#include "common/reader/source.h"

typedef struct rejected_item {
    uint64_t commit;
    entry_name name;
} rejected_item;

/* Those that a reader has tried and given up. It outlasts a listing. */
typedef ARRAY(rejected_item) rejected_items;

/* The newest that fits the options and is not rejected, or NULL. Only a step or a commit number
 * selects one that the run does not resume from, and only if no other fits. */
catalog_item *selection_find(const source *from, const ckptd_read_options *options,
                             const rejected_items *rejected);

/* Sets `note` to a sentence that names the folders which the user may have expected in place of
 * `chosen`. `chosen` may be NULL. False if there are none. */
bool selection_note_others(const source *from, const catalog_item *chosen, ckptd_error *note);

/* Whether it gave its name up to a later save, and nothing has that name now. Whoever deleted that
 * one may have meant to roll back past both. */
bool selection_has_lost_name(const source *from, const catalog_item *chosen);

/* The error for a step that is not there. */
ckptd_code selection_no_such_step(const source *from, int64_t step, ckptd_error *error);

bool selection_may_be_latest(const source *from, const catalog_item *item);

#endif

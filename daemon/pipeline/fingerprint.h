/* A guess at which parcels are as they were in the last save, from a few bytes of each. A mark that
 * differs proves a change. One that matches proves nothing: it only decides which parcels are worth
 * hashing ahead, and which share a pack. */
#ifndef CKPTD_DAEMON_PIPELINE_FINGERPRINT_H
#define CKPTD_DAEMON_PIPELINE_FINGERPRINT_H

#include "daemon/pipeline/chunk_list.h"

/* Zeroed, it knows of no save. */
typedef struct mark_set {
    uint64_t *items; /* by parcel until they are settled, and then sorted */
    size_t count;
} mark_set;

/* Marks all parcels, sets their looks_same, and routes as steady those that look the same and did
 * not change unseen the last time. */
ckptd_code fingerprint_take(const mark_set *last, chunk_list *list, const char *slot,
                            mark_set *taken, ckptd_error *error);

/* Once every parcel has been hashed: `taken` replaces `last`, and is left empty. */
void fingerprint_settle(mark_set *last, const chunk_list *list, mark_set *taken);

void fingerprint_free(mark_set *set);

#endif

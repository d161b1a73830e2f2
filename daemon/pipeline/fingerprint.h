/* A guess at which chunks are as they were in the last save, from a few bytes of each. A
 * fingerprint that
 * differs proves a change. One that matches proves nothing: it only decides which chunks are worth
 * hashing ahead, and which share a pack. */
#ifndef CKPTD_DAEMON_PIPELINE_FINGERPRINT_H
#define CKPTD_DAEMON_PIPELINE_FINGERPRINT_H

#include "daemon/pipeline/chunk_list.h"

/* Zeroed, it knows of no save. */
typedef struct fingerprint_set {
    uint64_t *items; /* by chunk until they are settled, and then sorted */
    size_t count;
} fingerprint_set;

/* Takes one of each chunk, sets its looks_same, and groups as stable those that look the same and
 * did not change unseen the last time. */
ckptd_code fingerprint_take(const fingerprint_set *last, chunk_list *list, const char *slot,
                            fingerprint_set *taken, ckptd_error *error);

/* Once every chunk has been hashed: `taken` replaces `last`, and is left empty. */
void fingerprint_settle(fingerprint_set *last, const chunk_list *list, fingerprint_set *taken);

void fingerprint_free(fingerprint_set *set);

#endif

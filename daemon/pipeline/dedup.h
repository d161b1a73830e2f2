/* Unchanged data is not written again. A pack of the newest checkpoint, the base, becomes a hard
 * link in the save if the full hash of each of its chunks is that of the slot's bytes, and the pack
 * has lately been read back from the disk. Whatever goes wrong on the way there, it is written. */
#ifndef CKPTD_DAEMON_PIPELINE_DEDUP_H
#define CKPTD_DAEMON_PIPELINE_DEDUP_H

#include "common/repo/catalog.h"
#include "daemon/pipeline/encode_pool.h"
#include "daemon/pipeline/fingerprint.h"
#include "daemon/pipeline/heartbeat.h"

/* A pack that was read back and found sound. */
typedef struct verified_pack {
    uint64_t inode; /* with the next two, it tells whether a file is still that one */
    uint64_t modified_ns;
    hash128 hash;
    uint64_t checked_ms;
} verified_pack;

/* What one rank's saves of an epoch hand on to the next. Zeroed, it is empty. */
typedef struct dedup_history {
    fingerprint_set last;          /* of the last save that was written whole */
    fingerprint_set current;       /* of the save under way */
    ARRAY(verified_pack) verified; /* the packs that were last linked, sorted */
    uint64_t reverify_generation;  /* when they were */
    uint64_t refused_until_ms;     /* the filesystem has no links, so none is tried until then */
} dedup_history;

/* It is all borrowed for the call. */
typedef struct dedup_input {
    encode_pool *encoders; /* its threads hash the slot */
    pool *io;              /* its threads read packs back */
    const folder *run;
    catalog *checkpoints; /* the run's */
    const folder *save;
    const char *model_name; /* a file made in `save`: a link must have its mode and owner */
    uint32_t rank;
    int64_t step;
    ckptd_codec codec;
    const char *slot; /* with all of the save's data */
    /* The trainer raises it when it restores or meets damage. Every pack is then read back anew. */
    uint64_t reverify_generation;
    heartbeat *alive;
    _Atomic uint64_t *done_bytes; /* rises by the raw bytes of each pack that is linked */
    ckptd_error *warning;         /* set if the base turns out to be damaged */
} dedup_input;

/* Links what it can, and leaves in `list` the plan for the rest: the linked packs are its first,
 * their chunks are GROUP_LINKED, and each other chunk has the group in which it is to be written.
 */
ckptd_code dedup_link_unchanged(dedup_history *history, const dedup_input *input, chunk_list *list,
                                ckptd_error *error);

/* A save that does without dedup_link_unchanged calls this instead. */
void dedup_skip(dedup_history *history);

/* Call it when all chunks have been written. */
void dedup_remember(dedup_history *history, const chunk_list *list);

void dedup_history_free(dedup_history *history);

#endif

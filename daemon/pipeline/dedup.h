/* Unchanged data is not written again. A pack of the newest checkpoint, the base, is reused if the
 * full hash of each of its chunks is that of the slot's bytes. The save then gets a hard link to
 * one of two copies of that pack (pack_sources.h), or becomes the second copy if there is none yet.
 * Whatever goes wrong on the way there, the data is written. */
#ifndef CKPTD_DAEMON_PIPELINE_DEDUP_H
#define CKPTD_DAEMON_PIPELINE_DEDUP_H

#include "common/repo/catalog.h"
#include "daemon/pipeline/encode_pool.h"
#include "daemon/pipeline/fingerprint.h"
#include "daemon/pipeline/heartbeat.h"
#include "daemon/pipeline/read_back.h"

/* What one rank's saves of an epoch hand on to the next. Zeroed, it is empty. */
typedef struct dedup_history {
    fingerprint_set last;      /* of the last save that was written whole */
    fingerprint_set current;   /* of the save under way */
    verified_packs verified;   /* both copies of the packs that were last reused */
    time_t began_s;            /* when the first save came, since 1970 */
    uint64_t refused_until_ms; /* the filesystem has no links, so none is tried until then */
    bool has_spares;
} dedup_history;

/* It is all borrowed for the call. */
typedef struct dedup_input {
    encode_pool *encoders; /* its threads hash the slot */
    pool *io;              /* its threads read packs back */
    const folder *run;
    catalog *checkpoints; /* the run's */
    const folder *epoch;
    const folder *save;
    const char *model_name; /* a file made in `save`: a link must have its mode and owner */
    uint32_t rank;
    const save_meta *meta;
    ckptd_codec codec;
    const char *slot; /* with all of the save's data */
    heartbeat *alive;
    _Atomic uint64_t *done_bytes; /* rises by the raw bytes of each pack that is reused */
    ckptd_error *warning;         /* set if a copy turns out to be damaged */
} dedup_input;

/* Links what it can, and leaves in `list` the plan for the rest: the linked packs are its first,
 * and then come the copied ones. Their chunks are GROUP_LINKED, and each other chunk has the group
 * in which it is to be written.
 */
ckptd_code dedup_link_unchanged(dedup_history *history, const dedup_input *input, chunk_list *list,
                                ckptd_error *error);

/* A save that does without dedup_link_unchanged calls this instead. */
void dedup_skip(dedup_history *history);

/* Call it when all chunks have been written. */
void dedup_remember(dedup_history *history, const chunk_list *list);

/* Lets go of what it holds in the epoch's folder. */
void dedup_drop_spares(dedup_history *history, const folder *epoch, uint32_t rank);

void dedup_history_free(dedup_history *history);

#endif

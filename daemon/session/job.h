/* One save, or one removal, in the daemon. The loop makes it from a message, a run's thread carries
 * it out, and the loop reports the outcome; only the feed and the atomic fields are shared in
 * between. */
#ifndef CKPTD_DAEMON_SESSION_JOB_H
#define CKPTD_DAEMON_SESSION_JOB_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "common/repo/commit.h"
#include "common/repo/removal.h"
#include "daemon/memory/slot_map.h"
#include "daemon/pipeline/stream_window.h"

typedef struct save {
    TAILQ_ENTRY(save) link;

    save_meta meta;
    arena memory;
    ckptd_codec codec;
    uint64_t doubts; /* rises when the client may have seen a damaged pack */
    unsigned slot_number;
    slot_map_file slot;
    uint64_t table_offset;
    uint64_t table_bytes;
    ckptd_file *files; /* they follow the table, back to back */
    size_t file_count;
    bool memory_only;
    uint64_t timeout_ms; /* for the other ranks */
    bool released;       /* the client has been told that its slot is free */
    stream_window data;
    bool feeder_gone; /* the connection that fills its windows has ended */
    bool cut_off;     /* before the last of them */

    bool is_removal; /* then `meta` has only its sequence */
    removal to_remove;
    uint64_t needs_from; /* it is cancelled if a save from this sequence on has failed */
    bool cancelled;

    /* It was received before. The client may have had that outcome and reused the slot, so the
     * slot must not be read again. */
    bool repeated;
    bool slot_outgrown; /* the client will replace it, so it must not stay mapped */
    uint64_t received_ms;
    uint64_t started_ms;
    uint64_t arrival; /* its number among those of all runs */

    _Atomic uint64_t done_bytes;
    _Atomic uint64_t total_bytes;
    atomic_bool part_written; /* and it awaits the other ranks */
    _Atomic uint64_t beats;   /* rises while it does, or is paced, or looks for packs to link */
    atomic_bool is_orphan;    /* its trainer is dead */

    ckptd_error failure; /* CKPTD_OK once durable */
    ckptd_error warning;
    commit_result result;
} save;

/* Takes ownership of slot_fd, also on failure. It never waits for a disk. */
ckptd_code job_from_message(const cJSON *message, int slot_fd, save **made, ckptd_error *error);

/* A save of several ranks whose part an earlier daemon wrote, so that only the outcome is left. */
ckptd_code job_from_await(const cJSON *message, save **made, ckptd_error *error);
ckptd_code job_from_removal(const cJSON *message, save **made, ckptd_error *error);

void job_free(save *old);

#endif

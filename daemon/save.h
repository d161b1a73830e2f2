/* One save in the daemon. The loop makes it from a message, a run's thread carries it out, and the
 * loop reports the outcome; only the two counters are shared in between. */
#ifndef CKPTD_DAEMON_SAVE_H
#define CKPTD_DAEMON_SAVE_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "daemon/slot.h"
#include "proto/store/commit.h"

typedef struct save {
    TAILQ_ENTRY(save) link;

    save_meta meta;
    arena memory;
    ckptd_codec codec;
    unsigned slot_number;
    slot_file slot;
    uint64_t table_offset;
    uint64_t table_bytes;
    /* It was received before. The client may have had that outcome and reused the slot, so the
     * slot must not be read again. */
    bool repeated;
    bool slot_outgrown; /* the client will replace it, so it must not stay mapped */
    uint64_t received_ms;

    _Atomic uint64_t done_bytes;
    _Atomic uint64_t total_bytes;

    ckptd_error failure; /* CKPTD_OK once durable */
    ckptd_error warning;
    commit_result result;
} save;

/* Takes ownership of slot_fd, also on failure. It never waits for a disk. */
ckptd_code save_from_message(const cJSON *message, int slot_fd, save **made, ckptd_error *error);

void save_free(save *old);

#endif

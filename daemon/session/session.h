/* One trainer's session with one run directory: its grant, its queue of saves, and the thread that
 * works through them. It outlives the trainer until the queue is empty. */
#ifndef CKPTD_DAEMON_SESSION_SESSION_H
#define CKPTD_DAEMON_SESSION_SESSION_H

#include "daemon/ipc/connection.h"
#include "daemon/memory/snapshot_cache.h"
#include "daemon/session/job_runner.h"

/* What the run's thread is doing. Only an idle run is given something new. */
typedef enum session_activity {
    SESSION_IDLE,
    SESSION_SAVING,  /* the first of the queue */
    SESSION_TIDYING, /* deleting pruned checkpoints, and unmapping slots that the client replaced */
    SESSION_ENDING
} session_activity;

typedef struct run {
    TAILQ_ENTRY(run) link;
    server *owner;
    connection *client; /* NULL once it has gone */
    pid_t pid;
    bool finishing;    /* no more saves will come */
    bool said_goodbye; /* else the trainer died */
    bool crashed;      /* it said goodbye, but was ending on an error */
    bool lost_trainer; /* it went before the daemon began to stop */
    bool ends_for_good;
    char key[MESSAGE_RUN_KEY_BYTES];

    disk storage; /* the thread's, but for the fields that never change */
    pool *thread;
    pool_task task;
    uv_async_t task_done;
    atomic_bool task_finished;
    session_activity activity;
    bool tidy_wanted;
    bool drop_wanted;
    bool dropping;
    ckptd_error tidy_failure;

    TAILQ_HEAD(, save) queue;
    size_t queued;
    save *held;        /* the newest memory_only save, until a later one is durable */
    bool flush_wanted; /* for that one, once the later saves in the queue have failed */
    snapshot last_written;
    uint64_t highest_sequence;
    uint64_t highest_failed_sequence;
    uint64_t reported_bytes;
    uint64_t watched_bytes;

    uint64_t slot_bytes;
    uint64_t slots;

    run_record *facts;
    uint64_t job; /* its number in that record */
    /* The newest that the trainer has told. */
    uint64_t accepted_sequence;
    uint64_t busy_waits;
    uint64_t saves_skipped;
} run;

typedef struct session_identity {
    const char *path;
    const char *key;
    uint64_t epoch;
    token writer;
    uint32_t rank;
    uint32_t ranks;
    int64_t highest_step; /* that earlier daemons were sent, or -1 */
    int folder_fd;
    int live_fd;
} session_identity;

/* Gives `client` its run: a new one, or the one that it had before it lost its connection. It takes
 * ownership of the descriptors, also on failure. */
ckptd_code session_attach(connection *client, session_identity *identity, ckptd_error *error);

/* Takes ownership of the save, also on failure. */
ckptd_code session_enqueue(run *self, save *work, ckptd_error *error);

/* A save was refused before it could be queued. */
void session_note_refusal(run *self, uint64_t sequence);

/* The save or removal in the queue, or held, with that sequence; or NULL. */
save *session_find(const run *self, uint64_t sequence);

/* The save that its thread is at, or NULL. */
const save *session_current_save(const run *self);

/* Queues the save that is held in memory, if there is one. */
void session_flush(run *self);

/* The client is handed a dead trainer's slot, which is kept again if it dies before it saves. */
void session_inherit(run *self, const snapshot *memory);

/* The client has replaced its slots, so the old ones must not be kept alive by the daemon. */
void session_drop_slots(run *self);

/* No more saves will come. Once the last is done, the client's connection is closed. */
void session_finish(run *self);

/* The connection is going. */
void session_detach(run *self);

#endif

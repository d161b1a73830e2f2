/* One trainer's use of one run directory: its memory, its queue of jobs, and the thread that works
 * through them. It spans the trainer's connections, and outlives the trainer until the queue is
 * empty. It knows nothing of sockets or monitors: what happens goes to an observer.
 *
 * All calls and all events are on the loop's thread. A session frees itself after
 * SESSION_EVENT_ENDED. */
#ifndef CKPTD_DAEMON_SESSION_SESSION_H
#define CKPTD_DAEMON_SESSION_SESSION_H

#include <uv.h>

#include "daemon/memory/budget.h"
#include "daemon/os/server_state.h"
#include "daemon/session/job_queue.h"
#include "daemon/session/job_runner.h"
#include "daemon/session/lost_saves.h"

typedef struct session session;

typedef enum session_event_kind {
    SESSION_EVENT_ATTACHED,   /* a trainer has, for the first time or again */
    SESSION_EVENT_STAGED,     /* a save has come that was not seen before */
    SESSION_EVENT_STARTED,    /* the thread has taken the job up */
    SESSION_EVENT_PROGRESS,   /* more of a save is written; see session_poll_progress */
    SESSION_EVENT_ROOM,       /* a save in windows may be filled, or filled further */
    SESSION_EVENT_RELEASED,   /* the job's part is stored, so its slot is free */
    SESSION_EVENT_FINISHED,   /* the job has its result */
    SESSION_EVENT_SUPERSEDED, /* a held save is not needed any more */
    SESSION_EVENT_WARNING,
    SESSION_EVENT_SETTLED, /* the last word on a finished job, after all that it brought about */
    SESSION_EVENT_PRUNED,  /* what the last save displaced is out of sight */
    SESSION_EVENT_DAMAGE,  /* its damaged_count has changed */
    SESSION_EVENT_ENDED    /* the session has left its table */
} session_event_kind;

/* It is valid only during the call. */
typedef struct session_event {
    session_event_kind kind;
    const session *source;
    const job *about;           /* NULL for ATTACHED, WARNING, PRUNED, DAMAGE and ENDED */
    const ckptd_error *warning; /* only for WARNING */
} session_event;

/* It must not call into any session. */
typedef void session_observer(void *context, const session_event *event);

/* What sessions work with. All of it is borrowed, and outlives them. */
typedef struct session_services {
    uv_loop_t *loop;
    const server_state *server;
    encode_pool *encoders;
    budget *memory;
    snapshot_cache *cache;
    session_observer *observer;
    void *observer_context;
} session_services;

/* All sessions, and what they share. session_table.h has what is asked of them together. */
typedef struct session_table {
    session_services services;
    TAILQ_HEAD(, session) all; /* oldest first */
    size_t count;
    uint64_t arrivals; /* numbers the jobs */
    lost_saves lost;
} session_table;

typedef enum session_state {
    SESSION_NEW,
    SESSION_ATTACHED,  /* its trainer may send more */
    SESSION_FINISHING, /* it will not, unless it attaches again */
    SESSION_RELEASING, /* the queue is empty, and the thread lets go of the run */
    SESSION_ENDED
} session_state;

typedef enum session_ending {
    SESSION_ENDING_NONE,       /* not known yet */
    SESSION_ENDING_CLOSED,     /* the trainer said "close" */
    SESSION_ENDING_CRASHED,    /* it did, but was ending on an error */
    SESSION_ENDING_LOST,       /* it went without a word */
    SESSION_ENDING_DAEMON_STOP /* it was cut off, and may go on with the next daemon */
} session_ending;

/* What the thread is doing. Only an idle one is given something new. */
typedef enum session_activity {
    SESSION_IDLE,
    SESSION_RUNNING_JOB, /* the first of the queue */
    SESSION_PRUNING,
    SESSION_CLEANING,
    SESSION_CLOSING
} session_activity;

/* What is done between two jobs. Each includes the one before it. */
typedef enum session_cleanup {
    SESSION_CLEANUP_NONE,
    SESSION_CLEANUP_DAMAGE, /* looking at the damage that is recorded in the run */
    SESSION_CLEANUP_TRASH,  /* and deleting pruned checkpoints */
    SESSION_CLEANUP_SLOTS   /* and unmapping slots that the client has replaced */
} session_cleanup;

/* The thread's one task. From its submission until `finished` is seen, the loop only reads it. */
typedef struct session_task {
    pool_task base;
    session_activity activity;
    job *work;               /* for SESSION_RUNNING_JOB */
    session_cleanup cleanup; /* for SESSION_CLEANING */
    ckptd_error failure;     /* of pruning or cleaning */
    size_t damaged_count;    /* as cleaning found it */
    bool for_good;           /* for SESSION_CLOSING */
    atomic_bool finished;
} session_task;

/* Other modules may read these fields, but of `runner` only those that never change. */
struct session {
    TAILQ_ENTRY(session) link;
    session_table *table;
    session_state state;
    session_ending ending;
    pid_t pid;                       /* of the trainer that attached last */
    char key[MESSAGE_RUN_KEY_BYTES]; /* the client's name for the run's directory */

    reservation reserved;
    job_queue queue;
    snapshot *last_saved; /* owned; goes to the cache if the trainer dies. NULL for none */
    bool pruning_due;
    session_cleanup cleanup_due;
    size_t damaged_count; /* of the run's checkpoints; always 0 for a rank other than 0 */
    uint64_t cleaned_ms;

    job_runner runner;
    pool *thread;
    session_task task;
    uv_async_t wake; /* how the thread calls the loop */
};

/* Adds a session to the table. It takes ownership of both descriptors, also on failure. Then either
 * session_attach or session_discard must follow. */
ckptd_code session_create(session_table *sessions, const open_request *opened, int run_fd,
                          int live_fd, session **created, ckptd_error *error);

/* Ends a session that no trainer has attached to. No event tells of it. */
void session_discard(session *self);

/* A trainer takes it up, or takes it over from its own earlier connection. */
void session_attach(session *self, pid_t pid);

/* The slot that a dead trainer left for this run, now counted as this session's; or NULL. It stays
 * the session's, and is cached again if this trainer too dies before it saves. */
const snapshot_slot *session_inherit(session *self);

/* Frees that slot instead. */
void session_decline_inheritance(session *self);

/* Replaces self->reserved. */
void session_reserve(session *self, const reserve_request *asked);

/* Takes ownership of the job, also on failure. One that it has already is dropped. */
ckptd_code session_enqueue(session *self, job *added, ckptd_error *error);

/* A save was refused, so the removals that need it must be cancelled. */
void session_note_refusal(session *self, uint64_t sequence);

/* More of a save in windows is filled, or it is given up. One that is over already is fine. */
ckptd_code session_fill(session *self, const fill_request *filled, ckptd_error *error);

/* Has the save written that is held in memory, if there is one. */
void session_flush(session *self);

/* The trainer is ending of its own will, so its slot is not kept. */
void session_note_close(session *self, bool crashed);

/* No more requests will come. It may be said more than once. */
void session_finish(session *self);

/* Emits SESSION_EVENT_PROGRESS if bytes have been written since the last call. An idle session
 * looks now and then for damage that others have recorded. */
void session_poll_progress(session *self);

bool session_daemon_is_stopping(const session *self);

/* The job that its thread is at, or NULL. */
const job *session_current_job(const session *self);

/* The same, but NULL for a removal. */
const job *session_current_save(const session *self);

static inline const char *session_path(const session *self)
{
    return self->runner.run.path;
}

#endif

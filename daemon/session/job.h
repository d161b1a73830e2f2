/* One piece of a session's work: a save, a stock file, the commit of a capture, a removal, or the
 * wait for a save's other ranks.
 *
 * The loop makes a job, queues it and reports its outcome, and in between the session's thread
 * carries it out. So a job has four parts, by who may touch them:
 *
 *     state and times   the loop
 *     request           fixed once the job has started; both read it
 *     progress          both, through atomics and the window's own lock
 *     result            the thread, and the loop once that is done */
#ifndef CKPTD_DAEMON_SESSION_JOB_H
#define CKPTD_DAEMON_SESSION_JOB_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "common/repo/commit.h"
#include "daemon/memory/slot_map.h"
#include "daemon/pipeline/stream_window.h"
#include "proto/requests.h"

typedef enum job_kind {
    JOB_SAVE,
    JOB_FILE,
    JOB_COMMIT,
    JOB_AWAIT, /* a save of several ranks whose part an earlier daemon wrote */
    JOB_REMOVAL
} job_kind;

typedef enum job_state {
    JOB_NEW,
    JOB_HELD,          /* a memory_only save, which nobody has asked to be written */
    JOB_FLUSH_PENDING, /* somebody has, but a later save that would supersede it is queued */
    JOB_QUEUED,
    JOB_RUNNING,
    JOB_PART_STORED, /* running: its slot is free, and it awaits the other ranks */
    JOB_DONE,
    JOB_FAILED,
    JOB_SUPERSEDED,
    JOB_CANCELLED /* a removal that needed a save which failed; the thread only words the error */
} job_state;

/* Who fills the slot of a save in windows. */
typedef enum job_stream {
    JOB_STREAM_NONE, /* it is no such save */
    JOB_STREAM_OPEN,
    JOB_STREAM_ENDED,  /* the connection went after the last window */
    JOB_STREAM_CUT_OFF /* it went before that */
} job_stream;

typedef struct job_request {
    job_kind kind;
    uint64_t sequence;
    union {
        save_request save; /* an await has only meta and timeout_ms */
        remove_request removal;
    };
    arena memory;       /* what those point to */
    slot_map_file slot; /* of a save or a file; else its fd is -1 */
    int folder_fds[2];  /* of a file: its folder and its second folder; else -1 */
    /* It was received before. The client may have had that outcome and reused the slot, so the
     * slot must not be read again. */
    bool repeated;
    bool may_have_failed; /* it or a later one has failed or was refused, as of its start */
    bool slot_outgrown;   /* the client will replace it, so it must not stay mapped */
} job_request;

typedef struct job_progress {
    stream_window window; /* its callback wakes the loop, for part_stored too */
    _Atomic uint64_t done_bytes;
    _Atomic uint64_t total_bytes;
    _Atomic uint64_t heartbeats; /* rises while it awaits ranks, is paced, or seeks packs to link */
    atomic_bool part_stored;     /* asks the loop for JOB_PART_STORED */
    atomic_bool trainer_gone;    /* tells the thread */
} job_progress;

typedef struct job_result {
    ckptd_error failure; /* CKPTD_OK on success */
    ckptd_error warning;
    commit_result commit;
    bool prunes; /* job_runner_prune is to follow */
} job_result;

typedef struct job {
    TAILQ_ENTRY(job) link;
    job_state state;
    job_stream stream;
    uint64_t arrival; /* its number among the jobs of all sessions */
    uint64_t received_ms;
    uint64_t started_ms;
    uint64_t finished_ms;
    uint64_t polled_bytes; /* done_bytes as of the last SESSION_EVENT_PROGRESS */

    job_request request;
    job_progress progress;
    job_result result;
} job;

/* It takes ownership of `memory`, which it leaves empty, and of the request's descriptors, which it
 * sets to -1, also on failure. It never waits for a disk. */
ckptd_code job_create(const request_message *asked, arena *memory, int fds[REQUEST_MAX_FDS],
                      job **created, ckptd_error *error);

void job_free(job *self);

void job_move(job *self, job_state to);

/* No more windows will come. If some are missing, the save fails with `cause`. */
void job_end_stream(job *self, const ckptd_error *cause);

/* True of all but a removal. */
static inline bool job_is_save(const job *self)
{
    return self->request.kind != JOB_REMOVAL;
}

/* Such a file is only a part of a save. Its outcome is told by the capture's commit. */
static inline bool job_is_captured_file(const job *self)
{
    return self->request.kind == JOB_FILE && self->request.save.meta.is_capture;
}

/* NULL unless it writes a lone file. */
static inline const char *job_lone_file_name(const job *self)
{
    const bool is_lone = self->request.kind == JOB_FILE && !job_is_captured_file(self);
    return is_lone ? self->request.save.file.path : NULL;
}

static inline bool job_counts_as_save(const job *self)
{
    return job_is_save(self) && !job_is_captured_file(self);
}

/* -1 for a removal. */
static inline int64_t job_step(const job *self)
{
    return job_is_save(self) ? self->request.save.meta.step : -1;
}

/* Of a job that has finished. A held save counts from its flush. */
static inline uint64_t job_duration_ms(const job *self)
{
    return self->finished_ms - self->received_ms;
}

/* A number that rises whenever the job gets on. */
static inline uint64_t job_activity(const job *self)
{
    return atomic_load(&self->progress.done_bytes) + atomic_load(&self->progress.heartbeats);
}

#endif

/* The order of one session's jobs. They run one at a time, as they came, except that the newest
 * memory_only save waits beside the queue until it is flushed or superseded. The queue owns its
 * jobs and moves their states. It does no I/O, and only the loop touches it. */
#ifndef CKPTD_DAEMON_SESSION_JOB_QUEUE_H
#define CKPTD_DAEMON_SESSION_JOB_QUEUE_H

#include "daemon/session/job.h"

typedef struct job_queue {
    TAILQ_HEAD(, job) jobs; /* only the first may have started */
    size_t count;
    job *held; /* not among those; or NULL */
    uint64_t highest_sequence;
    uint64_t highest_failed_sequence; /* of a save */
} job_queue;

void job_queue_init(job_queue *self);

/* The job, queued or held, with that sequence; or NULL. */
job *job_queue_find(const job_queue *self, uint64_t sequence);

/* Takes a new job whose sequence it does not have, and queues or holds it. Returns the held save
 * that this one supersedes, which is then the caller's; or NULL. */
job *job_queue_add(job_queue *self, job *added);

/* Queues the held save and returns it. NULL if there is none, or if it has to wait for the outcome
 * of a later save: ask again then. */
job *job_queue_flush(job_queue *self);

/* Starts the first job, which must be there, and returns it. */
job *job_queue_start(job_queue *self);

/* Ends the first job as its result says. It is then the caller's. */
job *job_queue_finish(job_queue *self);

/* The held save, if it is older than the save `sequence`. It is then the caller's. Else NULL. */
job *job_queue_supersede(job_queue *self, uint64_t sequence);

/* Counts a save as failed that never got into the queue. */
void job_queue_note_failure(job_queue *self, uint64_t sequence);

/* The lowest arrival number among its jobs, or UINT64_MAX. */
uint64_t job_queue_first_arrival(const job_queue *self);

#endif

#include "daemon/session/job_queue.h"

#include <assert.h>

#include "common/util/clock.h"

void job_queue_init(job_queue *self)
{
    *self = (job_queue){0};
    TAILQ_INIT(&self->jobs);
}

job *job_queue_find(const job_queue *self, uint64_t sequence)
{
    if (self->held != NULL && self->held->request.sequence == sequence) {
        return self->held;
    }
    job *each = NULL;
    TAILQ_FOREACH (each, &self->jobs, link) {
        if (each->request.sequence == sequence) {
            return each;
        }
    }
    return NULL;
}

static void append(job_queue *self, job *last)
{
    job_move(last, JOB_QUEUED);
    TAILQ_INSERT_TAIL(&self->jobs, last, link);
    self->count++;
}

job *job_queue_add(job_queue *self, job *added)
{
    job_request *request = &added->request;
    assert(job_queue_find(self, request->sequence) == NULL);
    request->repeated = request->sequence <= self->highest_sequence;
    self->highest_sequence = size_max(self->highest_sequence, request->sequence);
    if (request->repeated || !job_is_save(added) || !request->save.memory_only) {
        append(self, added);
        return NULL;
    }
    job *superseded = job_queue_supersede(self, request->sequence);
    assert(self->held == NULL);
    job_move(added, JOB_HELD);
    self->held = added;
    return superseded;
}

job *job_queue_flush(job_queue *self)
{
    job *held = self->held;
    if (held == NULL) {
        return NULL;
    }
    /* Saves commit in order. If a later one succeeds, this one is not needed at all. */
    const job *each = NULL;
    TAILQ_FOREACH (each, &self->jobs, link) {
        if (job_is_save(each) && each->request.sequence > held->request.sequence) {
            if (held->state == JOB_HELD) {
                job_move(held, JOB_FLUSH_PENDING);
            }
            return NULL;
        }
    }
    self->held = NULL;
    held->received_ms = clock_ms();
    append(self, held);
    return held;
}

job *job_queue_start(job_queue *self)
{
    job *first = TAILQ_FIRST(&self->jobs);
    const job_request *request = &first->request;
    first->started_ms = clock_ms();
    first->request.may_have_failed = self->highest_failed_sequence >= request->sequence;
    if (request->kind == JOB_AWAIT) {
        job_move(first, JOB_PART_STORED);
    } else if (request->kind == JOB_REMOVAL &&
               self->highest_failed_sequence >= request->removal.needs_from) {
        job_move(first, JOB_CANCELLED);
    } else {
        job_move(first, JOB_RUNNING);
    }
    return first;
}

job *job_queue_finish(job_queue *self)
{
    job *first = TAILQ_FIRST(&self->jobs);
    TAILQ_REMOVE(&self->jobs, first, link);
    self->count--;
    first->finished_ms = clock_ms();
    const bool failed = first->result.failure.code != CKPTD_OK;
    if (first->state == JOB_CANCELLED) {
        assert(failed);
        return first;
    }
    job_move(first, failed ? JOB_FAILED : JOB_DONE);
    if (failed && job_is_save(first)) {
        job_queue_note_failure(self, first->request.sequence);
    }
    return first;
}

job *job_queue_supersede(job_queue *self, uint64_t sequence)
{
    job *held = self->held;
    if (held == NULL || held->request.sequence >= sequence) {
        return NULL;
    }
    self->held = NULL;
    job_move(held, JOB_SUPERSEDED);
    return held;
}

void job_queue_note_failure(job_queue *self, uint64_t sequence)
{
    self->highest_failed_sequence = size_max(self->highest_failed_sequence, sequence);
}

uint64_t job_queue_first_arrival(const job_queue *self)
{
    uint64_t first = self->held != NULL ? self->held->arrival : UINT64_MAX;
    const job *each = NULL;
    TAILQ_FOREACH (each, &self->jobs, link) {
        first = size_min(first, each->arrival);
    }
    return first;
}

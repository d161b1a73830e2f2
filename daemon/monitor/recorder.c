#include "daemon/monitor/recorder.h"

#include <assert.h>
#include <stdlib.h>

#include "common/util/clock.h"

#define MS UINT64_C(1000)
#define SECONDS UINT64_C(1000000)

static const histogram_bounds_us stall_bounds = {
    MS / 2,      1 * MS,       5 * MS / 2,   5 * MS,       10 * MS,      25 * MS,
    50 * MS,     100 * MS,     250 * MS,     500 * MS,     1 * SECONDS,  2500 * MS,
    5 * SECONDS, 10 * SECONDS, 30 * SECONDS, 60 * SECONDS, 300 * SECONDS};
static const histogram_bounds_us durable_bounds = {
    10 * MS,      25 * MS,       50 * MS,       100 * MS,      250 * MS,      500 * MS,
    1 * SECONDS,  2500 * MS,     5 * SECONDS,   10 * SECONDS,  20 * SECONDS,  30 * SECONDS,
    60 * SECONDS, 120 * SECONDS, 300 * SECONDS, 600 * SECONDS, 1800 * SECONDS};

void recorder_init(recorder *self)
{
    *self =
        (recorder){.stalls.bounds_us = stall_bounds, .times_to_durable.bounds_us = durable_bounds};
    TAILQ_INIT(&self->sessions);
}

void recorder_destroy(recorder *self)
{
    assert(self->session_count == 0);
    run_stats_free_all(&self->runs);
}

ckptd_code recorder_add_session(recorder *self, const session *source, ckptd_error *error)
{
    recorded_session *entry = calloc(1, sizeof *entry);
    if (entry == NULL) {
        return error_no_memory(error);
    }
    const writer_identity *id = &source->runner.id;
    entry->stats =
        run_stats_open(&self->runs, source->key, session_path(source), id->rank, id->ranks);
    if (entry->stats == NULL) {
        free(entry);
        return error_no_memory(error);
    }
    entry->source = source;
    entry->generation = entry->stats->generation;
    TAILQ_INSERT_TAIL(&self->sessions, entry, link);
    self->session_count++;
    return CKPTD_OK;
}

static recorded_session *find(const recorder *self, const session *source)
{
    recorded_session *each = TAILQ_FIRST(&self->sessions);
    while (each != NULL && each->source != source) {
        each = TAILQ_NEXT(each, link);
    }
    assert(each != NULL);
    return each;
}

static void record_attached(recorder *self, const recorded_session *entry)
{
    run_stats *stats = entry->stats;
    if (entry->generation == stats->generation) {
        stats->live = entry->source;
        stats->pid = entry->source->pid;
        stats->epoch = entry->source->runner.id.epoch;
    }
    self->version++;
}

static void record_ended(recorder *self, recorded_session *entry)
{
    run_stats *stats = entry->stats;
    if (entry->generation == stats->generation) {
        stats->ending_of_latest = recorder_ending_of(entry->source);
    }
    TAILQ_REMOVE(&self->sessions, entry, link);
    self->session_count--;
    /* A session that was fenced may linger beside the next one. */
    stats->live = NULL;
    const recorded_session *each = NULL;
    TAILQ_FOREACH (each, &self->sessions, link) {
        if (each->stats == stats) {
            stats->live = each->source;
        }
    }
    free(entry);
    if (stats->live == NULL) {
        run_stats_end(&self->runs, stats, stats->ending_of_latest);
    }
    self->version++;
}

static void record_accepted(recorded_session *entry, uint64_t sequence, int64_t step)
{
    if (sequence >= entry->accepted_sequence) {
        entry->accepted_sequence = sequence;
        entry->stats->last_accepted_step = step;
    }
}

static void record_error(recorder *self, const recorded_session *entry, int64_t step,
                         const ckptd_error *cause, bool from_client)
{
    entry->stats->last_error = (run_stats_error){*cause, step, clock_ms(), from_client};
    self->version++;
}

/* The newest of them is in last_error. */
static void count_failures(recorder *self, const recorded_session *entry, uint64_t count,
                           uint64_t sequence, uint64_t duration_ms)
{
    const run_stats_error *last = &entry->stats->last_error;
    entry->stats->saves_failed += count;
    self->saves_failed += count;
    run_stats_add_outcome(entry->stats, (run_stats_position){entry->generation, sequence},
                          &(run_stats_outcome){.step = last->step,
                                               .code = last->cause.code,
                                               .time_ms = last->time_ms,
                                               .duration_ms = duration_ms});
}

static void record_finished(recorder *self, const recorded_session *entry, const job *work)
{
    run_stats *stats = entry->stats;
    const uint64_t done_bytes = atomic_load(&work->progress.done_bytes);
    stats->written_bytes += done_bytes;
    self->written_bytes += done_bytes;
    if (work->state == JOB_FAILED) {
        record_error(self, entry, job_step(work), &work->result.failure, false);
    }
    if (!job_counts_as_save(work) || work->request.repeated) {
        return;
    }
    const uint64_t duration_ms = job_duration_ms(work);
    if (work->state == JOB_FAILED) {
        count_failures(self, entry, 1, work->request.sequence, duration_ms);
        return;
    }
    const index_totals *totals = &work->result.commit.totals;
    const char *lone_name = job_lone_file_name(work);
    stats->saves_durable++;
    self->saves_durable++;
    self->version++;
    prometheus_observe(&self->times_to_durable, duration_ms * MS);
    run_stats_add_outcome(stats, (run_stats_position){entry->generation, work->request.sequence},
                          &(run_stats_outcome){job_step(work), CKPTD_OK, work->finished_ms,
                                               duration_ms, totals->raw_bytes, totals->stored_bytes,
                                               index_new_bytes(totals),
                                               name_entry(lone_name != NULL ? lone_name : "")});
}

void recorder_observe(recorder *self, const session_event *event)
{
    recorded_session *entry = find(self, event->source);
    switch (event->kind) {
    case SESSION_EVENT_ATTACHED:
        record_attached(self, entry);
        entry->stats->only_files = event->source->runner.only_files;
        break;
    case SESSION_EVENT_STAGED:
        record_accepted(entry, event->about->request.sequence, job_step(event->about));
        entry->stats->last_staged_step = job_step(event->about);
        break;
    case SESSION_EVENT_FINISHED:
        record_finished(self, entry, event->about);
        break;
    case SESSION_EVENT_DAMAGE:
        self->version++;
        break;
    case SESSION_EVENT_ENDED:
        record_ended(self, entry);
        break;
    default:
        break;
    }
}

void recorder_refusal(recorder *self, const session *source, uint64_t sequence, int64_t step,
                      const ckptd_error *cause)
{
    const recorded_session *entry = find(self, source);
    record_error(self, entry, step, cause, false);
    count_failures(self, entry, 1, size_max(sequence, source->queue.highest_sequence), 0);
}

/* A message may be older than the last one that had the count. */
static void advance_count(uint64_t *total, uint64_t *known, uint64_t told)
{
    if (told > *known) {
        *total += told - *known;
        *known = told;
    }
}

void recorder_report(recorder *self, const session *source, const report_request *told)
{
    recorded_session *entry = find(self, source);
    run_stats *stats = entry->stats;
    advance_count(&stats->busy_waits, &entry->busy_waits, told->busy_waits);
    advance_count(&stats->saves_skipped, &entry->saves_skipped, told->saves_skipped);
    for (size_t i = 0; i < told->stall_count; i++) {
        stats->stall_count++;
        stats->last_stall_us = told->stalls_us[i];
        stats->total_stall_us += told->stalls_us[i];
        prometheus_observe(&self->stalls, told->stalls_us[i]);
    }
    if (told->accepted_sequence != 0) {
        record_accepted(entry, told->accepted_sequence, told->accepted_step);
    }
    if (told->failure_count > 0) {
        record_error(self, entry, told->failed_step, &told->failure, true);
        count_failures(self, entry, told->failure_count, told->failed_sequence, 0);
    }
}

void recorder_stopping(recorder *self)
{
    self->version++;
}

run_stats_ending recorder_ending_of(const session *ended)
{
    static const run_stats_ending endings[] = {
        [SESSION_ENDING_CLOSED] = RUN_STATS_CLOSED,
        [SESSION_ENDING_CRASHED] = RUN_STATS_DIED,
        [SESSION_ENDING_LOST] = RUN_STATS_DIED,
        [SESSION_ENDING_DAEMON_STOP] = RUN_STATS_STOPPED,
    };
    assert(ended->ending != SESSION_ENDING_NONE);
    return endings[ended->ending];
}

static uint64_t bytes_under_way(const session *source)
{
    const job *work = source != NULL ? session_current_save(source) : NULL;
    return work != NULL ? atomic_load(&work->progress.done_bytes) : 0;
}

uint64_t recorder_run_bytes(const run_stats *stats)
{
    return stats->written_bytes + bytes_under_way(stats->live);
}

uint64_t recorder_daemon_bytes(const recorder *self)
{
    uint64_t total_bytes = self->written_bytes;
    const recorded_session *each = NULL;
    TAILQ_FOREACH (each, &self->sessions, link) {
        total_bytes += bytes_under_way(each->source);
    }
    return total_bytes;
}

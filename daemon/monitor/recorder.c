#include "daemon/monitor/recorder.h"

#include <inttypes.h>

#include "common/util/clock.h"
#include "daemon/ipc/drain.h"
#include "daemon/ipc/watch.h"
#include "daemon/monitor/metrics.h"
#include "daemon/monitor/status.h"
#include "daemon/os/log.h"

void recorder_opened(run *self)
{
    run_record *facts = self->facts;
    if (self->job == facts->job) {
        facts->live = self;
        facts->pid = self->pid;
        facts->epoch = self->storage.epoch_number;
    }
    self->owner->monitoring.file_outdated = true;
    json_out event = watch_event("opened", self);
    json_add_count(&event, event.root, "pid", (uint64_t)self->pid);
    watch_publish(self->owner, &event);
}

void recorder_ended(run *self)
{
    const run_stats_ending how = self->crashed        ? RUN_STATS_DIED
                                 : self->said_goodbye ? RUN_STATS_CLOSED
                                 : self->lost_trainer ? RUN_STATS_DIED
                                                      : RUN_STATS_STOPPED;
    const char *cause =
        self->crashed ? "; its trainer ended on an error" : "; its trainer went without closing it";
    log_line(how == RUN_STATS_DIED ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO,
             "%s: epoch %" PRIu64 " has ended%s", self->storage.run.path,
             self->storage.epoch_number, how == RUN_STATS_DIED ? cause : "");
    json_out event = watch_event("ended", self);
    json_add_text(&event, event.root, "how", run_stats_ending_name(how));
    watch_publish(self->owner, &event);

    /* A job that was fenced may linger beside the next one. */
    run_record *facts = self->facts;
    facts->ending_of_latest = self->job == facts->job ? how : facts->ending_of_latest;
    facts->live = NULL;
    const run *each = NULL;
    TAILQ_FOREACH (each, &self->owner->runs, link) {
        facts->live = each->facts == facts ? each : facts->live;
    }
    if (facts->live == NULL) {
        run_stats_end(&self->owner->monitoring.records, facts, facts->ending_of_latest);
    }
    self->facts = NULL;
    self->owner->monitoring.file_outdated = true;
}

static void note_accepted(run *self, uint64_t sequence, int64_t step)
{
    if (sequence >= self->accepted_sequence) {
        self->accepted_sequence = sequence;
        self->facts->last_accepted_step = step;
    }
}

void recorder_staged(run *self, const save *work)
{
    note_accepted(self, work->meta.sequence, work->meta.step);
    self->facts->last_staged_step = work->meta.step;
    json_out event = watch_event("staged", self);
    status_add_step(&event, event.root, "step", work->meta.step);
    json_add_flag(&event, event.root, "memory_only", work->memory_only);
    watch_publish(self->owner, &event);
}

static void note_error(run *self, int64_t step, const ckptd_error *cause, bool from_client)
{
    self->facts->last_error = (run_stats_error){*cause, step, clock_ms(), from_client};
    self->owner->monitoring.file_outdated = true;
    json_out event = watch_event("failed", self);
    status_add_step(&event, event.root, "step", step);
    message_add_error(&event, event.root, "error", cause);
    json_add_text(&event, event.root, "source", from_client ? "client" : "daemon");
    watch_publish(self->owner, &event);
}

/* The newest of them is in last_error. */
static void count_failures(run *self, uint64_t count, uint64_t sequence, uint64_t duration_ms)
{
    const run_stats_error *last = &self->facts->last_error;
    self->facts->saves_failed += count;
    self->owner->monitoring.saves_failed += count;
    run_stats_add_outcome(self->facts, (run_stats_position){self->job, sequence},
                          &(run_stats_outcome){.step = last->step,
                                               .code = last->cause.code,
                                               .time_ms = last->time_ms,
                                               .duration_ms = duration_ms});
}

static void count_durable(run *self, const save *work, uint64_t duration_ms)
{
    monitor *all = &self->owner->monitoring;
    const index_totals *totals = &work->result.totals;
    self->facts->saves_durable++;
    all->saves_durable++;
    all->file_outdated = true;
    metrics_observe_time_to_durable(all, duration_ms);
    run_stats_add_outcome(self->facts, (run_stats_position){self->job, work->meta.sequence},
                          &(run_stats_outcome){work->meta.step, CKPTD_OK, clock_ms(), duration_ms,
                                               totals->raw_bytes, totals->stored_bytes,
                                               index_new_bytes(totals)});

    json_out event = watch_event("durable", self);
    status_add_step(&event, event.root, "step", work->meta.step);
    json_add_text(&event, event.root, "checkpoint", catalog_name(work->result.item).text);
    json_add_count(&event, event.root, "raw_bytes", totals->raw_bytes);
    json_add_count(&event, event.root, "stored_bytes", totals->stored_bytes);
    json_add_count(&event, event.root, "new_bytes", index_new_bytes(totals));
    json_add_count(&event, event.root, "nan_tensors", totals->nan_tensors);
    json_add_count(&event, event.root, "duration_ms", duration_ms);
    watch_publish(self->owner, &event);
}

static void tell_removed(const run *self, const removal *done)
{
    const char *path = self->storage.run.path;
    json_out event = watch_event("removed", self);
    if (done->label != NULL) {
        json_add_text(&event, event.root, "label", done->label);
        log_line(LOG_LEVEL_INFO, "%s: the removal of the label %s is done", path, done->label);
    } else {
        status_add_step(&event, event.root, "step", done->step);
        log_line(LOG_LEVEL_INFO, "%s: the removal of step %" PRId64 " is done", path, done->step);
    }
    watch_publish(self->owner, &event);
}

void recorder_outcome(run *self, const save *work)
{
    const uint64_t done_bytes = atomic_load(&work->done_bytes);
    const uint64_t duration_ms = clock_ms() - work->received_ms;
    const bool failed = work->failure.code != CKPTD_OK;
    self->facts->written_bytes += done_bytes;
    self->owner->monitoring.written_bytes += done_bytes;
    drain_note_outcome(self, work);
    if (failed && !work->cancelled) {
        note_error(self, work->is_removal ? -1 : work->meta.step, &work->failure, false);
    }
    if (work->repeated || (work->is_removal && failed)) {
        return;
    }
    if (work->is_removal) {
        tell_removed(self, &work->to_remove);
    } else if (failed) {
        count_failures(self, 1, work->meta.sequence, duration_ms);
    } else {
        count_durable(self, work, duration_ms);
    }
}

void recorder_refusal(run *self, uint64_t sequence, int64_t step, const ckptd_error *cause)
{
    log_line(LOG_LEVEL_ERROR, "%s: refused a save: %s", self->storage.run.path, cause->message);
    note_error(self, step, cause, false);
    count_failures(self, 1, size_max(sequence, self->highest_sequence), 0);
}

/* A message may be older than the last one that had the count. */
static void advance_count(uint64_t *total, uint64_t *known, uint64_t told)
{
    if (told > *known) {
        *total += told - *known;
        *known = told;
    }
}

void recorder_counts(run *self, json_in *in, const cJSON *message)
{
    advance_count(&self->facts->busy_waits, &self->busy_waits,
                  json_count_or(in, message, "busy_waits", 0));
    advance_count(&self->facts->saves_skipped, &self->saves_skipped,
                  json_count_or(in, message, "saves_skipped", 0));
}

static void read_stalls(run *self, json_in *in, const cJSON *stalls)
{
    const cJSON *each = NULL;
    cJSON_ArrayForEach (each, stalls) {
        const uint64_t stall_us = json_as_count(in, each, "stalls_us");
        if (in->code == CKPTD_OK) {
            self->facts->stall_count++;
            self->facts->last_stall_us = stall_us;
            self->facts->total_stall_us += stall_us;
            metrics_observe_stall(&self->owner->monitoring, stall_us);
        }
    }
}

static void read_failures(run *self, json_in *in, const cJSON *failures)
{
    const uint64_t count = json_count(in, failures, "count");
    const uint64_t sequence = json_count(in, failures, "sequence");
    const int64_t step =
        json_find(failures, "step") == NULL ? -1 : (int64_t)json_count(in, failures, "step");
    const cJSON *error = json_object(in, failures, "error");
    const ckptd_code code = error_code_from_name(json_text(in, error, "code"));
    const char *text = json_text(in, error, "message");
    if (count == 0 || code == CKPTD_OK) {
        json_reject(in, "failures", "one or more, with an error");
    }
    if (in->code != CKPTD_OK) {
        return;
    }
    ckptd_error cause;
    error_format(&cause, code, "%s", text);
    log_line(LOG_LEVEL_ERROR, "%s: the trainer reports: %s", self->storage.run.path, cause.message);
    note_error(self, step, &cause, true);
    count_failures(self, count, sequence, 0);
}

ckptd_code recorder_report(run *self, const cJSON *message, ckptd_error *error)
{
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    recorder_counts(self, &in, message);
    read_stalls(self, &in, json_array(&in, message, "stalls_us"));
    const cJSON *accepted = json_find(message, "accepted");
    if (accepted != NULL) {
        const uint64_t sequence = json_count(&in, accepted, "sequence");
        const uint64_t step = json_count(&in, accepted, "step");
        TRY(in.code);
        note_accepted(self, sequence, (int64_t)step);
    }
    if (json_find(message, "failures") != NULL) {
        read_failures(self, &in, json_find(message, "failures"));
    }
    return in.code;
}

static uint64_t bytes_under_way(const run *self)
{
    const save *work = self == NULL ? NULL : session_current_save(self);
    return work == NULL ? 0 : atomic_load(&work->done_bytes);
}

uint64_t recorder_run_bytes(const run_record *facts)
{
    return facts->written_bytes + bytes_under_way(facts->live);
}

uint64_t recorder_daemon_bytes(const server *owner)
{
    uint64_t total_bytes = owner->monitoring.written_bytes;
    const run *each = NULL;
    TAILQ_FOREACH (each, &owner->runs, link) {
        total_bytes += bytes_under_way(each);
    }
    return total_bytes;
}

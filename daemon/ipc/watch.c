#include "daemon/ipc/watch.h"

#include <assert.h>

#include "common/util/clock.h"
#include "daemon/monitor/recorder.h"
#include "daemon/os/log.h"

#define MAX_BEHIND_BYTES (256 * KIB)

/* `source` is NULL for an event of the daemon itself. */
static json_out begin(const char *name, const session *source)
{
    watch_event_head head = {.name = name, .time_ms = clock_wall_ms()};
    if (source != NULL) {
        head.path = session_path(source);
        head.rank = source->runner.id.rank;
        head.epoch = source->runner.id.epoch;
    }
    return watch_event_build(&head);
}

static json_out begin_with_step(const char *name, const session *source, int64_t step)
{
    json_out out = begin(name, source);
    if (step >= 0) {
        json_add_count(&out, out.root, "step", (uint64_t)step);
    } else {
        json_add_null(&out, out.root, "step");
    }
    return out;
}

static json_out begin_with_save(const char *name, const session *source, const job *work)
{
    json_out out = begin_with_step(name, source, job_step(work));
    if (job_lone_file_name(work) != NULL) {
        json_add_text(&out, out.root, "file", job_lone_file_name(work));
    }
    return out;
}

static void unsubscribe(watch_stream *self, client *watcher)
{
    assert(self->watcher_count > 0);
    self->watcher_count--;
    client_set_role(watcher, CLIENT_MONITOR);
}

/* A stream never has a gap: it ends instead. */
static void deliver(watch_stream *self, client *watcher, const buffer *line)
{
    if (!line->failed && connection_unsent_bytes(&watcher->conn) + line->size <= MAX_BEHIND_BYTES) {
        connection_send(&watcher->conn, line);
        return;
    }
    log_line(LOG_LEVEL_WARNING, "dropped a watcher (pid %d): %s", watcher->peer.pid,
             line->failed ? "out of memory" : "it reads too slowly");
    self->dropped_count++;
    unsubscribe(self, watcher);
    connection_abort(&watcher->conn);
}

/* Deletes the event. */
static void publish(watch_stream *self, json_out *event)
{
    buffer line = {0};
    json_end(event, &line);
    client *each = NULL;
    TAILQ_FOREACH (each, &self->clients->all, link) {
        if (each->role == CLIENT_WATCHER) {
            deliver(self, each, &line);
        }
    }
    buffer_free(&line);
}

void watch_subscribe(watch_stream *self, client *monitor)
{
    if (monitor->role != CLIENT_WATCHER) {
        client_set_role(monitor, CLIENT_WATCHER);
        self->watcher_count++;
    }
}

void watch_leave(watch_stream *self, client *leaving)
{
    if (leaving->role != CLIENT_WATCHER) {
        return;
    }
    unsubscribe(self, leaving);
    if (server_is_stopping(*self->sessions->services.server) && self->sessions->count == 0) {
        json_out event = begin("stopped", NULL);
        buffer line = {0};
        json_end(&event, &line);
        connection_send(&leaving->conn, &line);
        buffer_free(&line);
    }
}

void watch_publish_failure(watch_stream *self, const session *source, int64_t step,
                           const ckptd_error *cause, bool from_client)
{
    if (self->watcher_count == 0) {
        return;
    }
    json_out out = begin_with_step("failed", source, step);
    message_add_error(&out, out.root, "error", cause);
    json_add_text(&out, out.root, "source", from_client ? "client" : "daemon");
    publish(self, &out);
}

void watch_publish_stopping(watch_stream *self)
{
    json_out out = begin("stopping", NULL);
    publish(self, &out);
}

static json_out describe_durable(const session *source, const job *work)
{
    const index_totals *totals = &work->result.commit.totals;
    json_out out = begin_with_save("durable", source, work);
    json_add_text(&out, out.root, "checkpoint", work->result.commit.name.text);
    json_add_count(&out, out.root, "raw_bytes", totals->raw_bytes);
    json_add_count(&out, out.root, "stored_bytes", totals->stored_bytes);
    json_add_count(&out, out.root, "new_bytes", index_new_bytes(totals));
    json_add_count(&out, out.root, "nan_tensors", totals->nan_tensors);
    json_add_count(&out, out.root, "duration_ms", job_duration_ms(work));
    return out;
}

static json_out describe_removed(const session *source, const remove_request *removed)
{
    if (removed->label == NULL) {
        return begin_with_step("removed", source, removed->step);
    }
    json_out out = begin("removed", source);
    json_add_text(&out, out.root, "label", removed->label);
    return out;
}

static void publish_outcome(watch_stream *self, const session *source, const job *work)
{
    if (job_is_captured_file(work)) {
        return;
    }
    if (work->state == JOB_FAILED) {
        watch_publish_failure(self, source, job_step(work), &work->result.failure, false);
    } else if (work->state == JOB_DONE && !work->request.repeated) {
        json_out out = job_is_save(work) ? describe_durable(source, work)
                                         : describe_removed(source, &work->request.removal);
        publish(self, &out);
    }
}

void watch_observe(watch_stream *self, const session_event *event)
{
    if (self->watcher_count == 0) {
        return;
    }
    const session *source = event->source;
    const job *work = event->about;
    json_out out;
    switch (event->kind) {
    case SESSION_EVENT_ATTACHED:
        out = begin("opened", source);
        json_add_count(&out, out.root, "pid", (uint64_t)source->pid);
        break;
    case SESSION_EVENT_STAGED:
        if (job_is_captured_file(work)) {
            return;
        }
        out = begin_with_save("staged", source, work);
        json_add_flag(&out, out.root, "memory_only", work->request.save.memory_only);
        break;
    case SESSION_EVENT_PROGRESS:
        out = begin_with_save("progress", source, work);
        json_add_count(&out, out.root, "done_bytes", work->polled_bytes);
        json_add_count(&out, out.root, "total_bytes", atomic_load(&work->progress.total_bytes));
        break;
    case SESSION_EVENT_FINISHED:
        publish_outcome(self, source, work);
        return;
    case SESSION_EVENT_SUPERSEDED:
        out = begin_with_step("superseded", source, job_step(work));
        break;
    case SESSION_EVENT_WARNING:
        out = begin("warning", source);
        json_add_text(&out, out.root, "message", event->warning->message);
        break;
    case SESSION_EVENT_DAMAGE:
        out = begin("damage", source);
        json_add_count(&out, out.root, "damaged_checkpoints", source->damaged_count);
        break;
    case SESSION_EVENT_ENDED:
        out = begin("ended", source);
        json_add_text(&out, out.root, "how", run_stats_ending_name(recorder_ending_of(source)));
        break;
    default:
        return;
    }
    publish(self, &out);
}

#include "daemon/ipc/client_events.h"

#include <inttypes.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/ipc/watch.h"
#include "daemon/os/log.h"

/* `work` may be NULL. */
static json_out begin(const char *name, const save *work)
{
    json_out event = json_begin();
    json_add_text(&event, event.root, "event", name);
    if (work != NULL) {
        json_add_count(&event, event.root, "sequence", work->meta.sequence);
    }
    return event;
}

static void deliver(const run *self, json_out *event)
{
    if (self->client != NULL) {
        connection_send(self->client, event);
    } else {
        cJSON_Delete(event->root);
    }
}

void client_events_warning(const run *self, const ckptd_error *warning)
{
    if (warning->code != CKPTD_OK) {
        log_line(LOG_LEVEL_WARNING, "%s", warning->message);
        json_out event = begin("warning", NULL);
        json_add_text(&event, event.root, "message", warning->message);
        deliver(self, &event);
        event = watch_event("warning", self);
        json_add_text(&event, event.root, "message", warning->message);
        watch_publish(self->owner, &event);
    }
}

static void tell_durable(const run *self, const save *work)
{
    const short_name name = catalog_name(work->result.item);
    const index_totals *totals = &work->result.totals;
    json_out event = begin("durable", work);
    json_add_count(&event, event.root, "step", (uint64_t)work->meta.step);
    json_add_text(&event, event.root, "checkpoint", name.text);
    json_add_count(&event, event.root, "raw_bytes", totals->raw_bytes);
    json_add_count(&event, event.root, "stored_bytes", totals->stored_bytes);
    json_add_count(&event, event.root, "nan_tensors", totals->nan_tensors);
    deliver(self, &event);
    log_line(LOG_LEVEL_INFO, "%s/%s is durable: %s stored of %s in %" PRIu64 " ms",
             self->storage.run.path, name.text, text_size(totals->stored_bytes).text,
             text_size(totals->raw_bytes).text, clock_ms() - work->received_ms);
}

static void tell_failed(const run *self, const save *work)
{
    log_line(LOG_LEVEL_ERROR, "%s: %s", self->storage.run.path, work->failure.message);
    /* A client whose windows this daemon stopped taking starts that save again with the next. */
    if (work->cut_off && self->owner->draining) {
        return;
    }
    json_out event = begin("failed", work);
    if (!work->is_removal) {
        json_add_count(&event, event.root, "step", (uint64_t)work->meta.step);
    }
    json_add_flag(&event, event.root, "cancelled", work->cancelled);
    message_add_error(&event, event.root, "error", &work->failure);
    deliver(self, &event);
}

void client_events_outcome(const run *self, const save *work)
{
    client_events_warning(self, &work->warning);
    if (work->failure.code != CKPTD_OK) {
        tell_failed(self, work);
    } else if (work->is_removal) {
        json_out event = begin("removed", work);
        deliver(self, &event);
    } else {
        tell_durable(self, work);
    }
}

void client_events_superseded(const run *self, const save *work)
{
    json_out event = begin("superseded", work);
    deliver(self, &event);
    event = watch_event("superseded", self);
    json_add_count(&event, event.root, "step", (uint64_t)work->meta.step);
    watch_publish(self->owner, &event);
}

void client_events_room(const run *self, const save *work)
{
    if (work->data.ring_bytes > 0 && !work->repeated && !work->feeder_gone) {
        json_out event = begin("room", work);
        json_add_count(&event, event.root, "consumed_bytes",
                       atomic_load(&work->data.consumed_bytes));
        deliver(self, &event);
    }
}

void client_events_released(const run *self, save *work)
{
    if (!work->released && atomic_load(&work->part_written)) {
        work->released = true;
        json_out event = begin("released", work);
        deliver(self, &event);
    }
}

static void show_progress(run *self)
{
    const save *work = session_current_save(self);
    if (work != NULL && atomic_load(&work->done_bytes) != self->watched_bytes) {
        self->watched_bytes = atomic_load(&work->done_bytes);
        json_out event = watch_event("progress", self);
        json_add_count(&event, event.root, "step", (uint64_t)work->meta.step);
        json_add_count(&event, event.root, "done_bytes", self->watched_bytes);
        json_add_count(&event, event.root, "total_bytes", atomic_load(&work->total_bytes));
        watch_publish(self->owner, &event);
    }
}

void client_events_progress(run *self)
{
    show_progress(self);
    if (self->activity != SESSION_SAVING || self->client == NULL || self->client->output.size > 0) {
        return;
    }
    const save *work = TAILQ_FIRST(&self->queue);
    const uint64_t done_bytes = atomic_load(&work->done_bytes);
    /* The wait for other ranks has its own timeout, and a better message than the client's. */
    const uint64_t activity = done_bytes + atomic_load(&work->beats);
    if (activity != self->reported_bytes) {
        self->reported_bytes = activity;
        json_out event = begin("progress", work);
        json_add_count(&event, event.root, "done_bytes", done_bytes);
        json_add_count(&event, event.root, "total_bytes", atomic_load(&work->total_bytes));
        deliver(self, &event);
    }
}

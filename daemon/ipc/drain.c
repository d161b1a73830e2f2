#include "daemon/ipc/drain.h"

#include <stdlib.h>

#include "daemon/monitor/status.h"
#include "daemon/os/log.h"

enum { MAX_FAILURES_LISTED = 64 };

typedef struct drain {
    uint64_t last_arrival; /* that it awaits */
    uint64_t saves_durable;
    uint64_t saves_failed;
    json_out reply;
    cJSON *failures;
} drain;

ckptd_code drain_begin(connection *client, bool then_stop, json_out *reply, ckptd_error *error)
{
    server *owner = client->owner;
    monitor *all = &owner->monitoring;
    drain *self = calloc(1, sizeof *self);
    if (self == NULL) {
        return error_no_memory(error);
    }
    log_line(LOG_LEVEL_INFO, "pid %d asks for a drain%s", client->pid,
             then_stop ? ", and then a stop" : "");
    self->last_arrival = all->arrivals;
    self->reply = *reply;
    *reply = (json_out){0};
    self->failures = json_add_array(&self->reply, self->reply.root, "failed");
    client->awaited_drain = self;
    all->drain_count++;
    if (then_stop && !all->stop_wanted) {
        all->stop_wanted = true;
        all->stop_after = all->arrivals;
    }
    run *each = NULL;
    TAILQ_FOREACH (each, &owner->runs, link) {
        session_flush(each);
    }
    return CKPTD_OK;
}

static void count(drain *self, const run *from, const save *work)
{
    if (work->failure.code == CKPTD_OK) {
        self->saves_durable++;
    } else if (self->saves_failed++ < MAX_FAILURES_LISTED) {
        json_out *out = &self->reply;
        cJSON *item = json_add_object(out, self->failures, NULL);
        json_add_text(out, item, "path", from->facts->path);
        json_add_count(out, item, "rank", from->storage.rank);
        status_add_step(out, item, "step", work->meta.step);
        message_add_error(out, item, "error", &work->failure);
    }
}

void drain_note_outcome(const run *from, const save *work)
{
    if (from->owner->monitoring.drain_count == 0 || work->is_removal) {
        return;
    }
    const connection *each = NULL;
    TAILQ_FOREACH (each, &from->owner->connections, link) {
        if (each->awaited_drain != NULL && work->arrival <= each->awaited_drain->last_arrival) {
            count(each->awaited_drain, from, work);
        }
    }
}

/* The earliest save or removal that is not over, or UINT64_MAX. */
static uint64_t find_first_arrival(const server *owner)
{
    uint64_t first = UINT64_MAX;
    const run *each = NULL;
    TAILQ_FOREACH (each, &owner->runs, link) {
        first = each->held == NULL ? first : size_min(first, each->held->arrival);
        const save *work = NULL;
        TAILQ_FOREACH (work, &each->queue, link) {
            first = size_min(first, work->arrival);
        }
    }
    return first;
}

static void answer(connection *client, bool stopping)
{
    drain *self = client->awaited_drain;
    json_out *out = &self->reply;
    json_add_count(out, out->root, "saves_durable", self->saves_durable);
    json_add_count(out, out->root, "saves_failed", self->saves_failed);
    json_add_flag(out, out->root, "stopping", stopping);
    connection_send(client, out);
    drain_leave(client);
    connection_resume(client);
}

void drain_review(server *owner)
{
    monitor *all = &owner->monitoring;
    if (all->drain_count == 0 && !all->stop_wanted) {
        return;
    }
    const uint64_t first = find_first_arrival(owner);
    const bool stops = all->stop_wanted && first > all->stop_after;
    connection *each = NULL;
    TAILQ_FOREACH (each, &owner->connections, link) {
        if (each->awaited_drain != NULL && first > each->awaited_drain->last_arrival) {
            answer(each, stops || owner->draining);
        }
    }
    if (stops) {
        all->stop_wanted = false;
        server_drain(owner, "drained");
    }
}

void drain_leave(connection *client)
{
    if (client->awaited_drain != NULL) {
        cJSON_Delete(client->awaited_drain->reply.root);
        free(client->awaited_drain);
        client->awaited_drain = NULL;
        client->owner->monitoring.drain_count--;
    }
}

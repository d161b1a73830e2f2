#include "daemon/status.h"

#include <unistd.h>

#include "daemon/run.h"
#include "proto/base/clock.h"

static void add_step(json_out *out, cJSON *parent, const char *key, int64_t step)
{
    if (step < 0) {
        json_add_null(out, parent, key);
    } else {
        json_add_count(out, parent, key, (uint64_t)step);
    }
}

static void add_writing(const run *each, json_out *out, cJSON *item)
{
    if (each->activity != RUN_SAVING || TAILQ_FIRST(&each->queue)->is_removal) {
        json_add_null(out, item, "writing");
        return;
    }
    const save *work = TAILQ_FIRST(&each->queue);
    cJSON *writing = json_add_object(out, item, "writing");
    add_step(out, writing, "step", work->meta.step);
    json_add_count(out, writing, "done_bytes", atomic_load(&work->done_bytes));
    json_add_count(out, writing, "total_bytes", atomic_load(&work->total_bytes));
}

static void add_run(const run *each, json_out *out, cJSON *item)
{
    json_add_text(out, item, "path", each->storage.run.path);
    json_add_count(out, item, "pid", (uint64_t)each->pid);
    json_add_count(out, item, "epoch", each->storage.epoch_number);
    json_add_count(out, item, "rank", each->storage.rank);
    json_add_count(out, item, "ranks", each->storage.ranks);
    json_add_flag(out, item, "connected", !each->finishing);
    json_add_count(out, item, "slots", each->slots);
    json_add_count(out, item, "slot_bytes", each->slot_bytes);
    json_add_count(out, item, "queued", each->queued);
    json_add_count(out, item, "saves_durable", each->saves_durable);
    json_add_count(out, item, "saves_failed", each->saves_failed);
    json_add_count(out, item, "busy_waits", each->busy_waits);
    add_step(out, item, "last_staged_step", each->last_staged_step);
    add_step(out, item, "last_durable_step", each->last_durable_step);
    add_step(out, item, "memory_only_step", each->held == NULL ? -1 : each->held->meta.step);
    add_writing(each, out, item);
    if (each->last_error.code == CKPTD_OK) {
        json_add_null(out, item, "last_error");
    } else {
        message_add_error(out, item, "last_error", &each->last_error);
    }
}

static void add_spare(const spare *kept, json_out *out, cJSON *item)
{
    json_add_text(out, item, "path", kept->path);
    add_step(out, item, "step", kept->memory.step);
    json_add_count(out, item, "size_bytes", kept->memory.size_bytes);
    json_add_count(out, item, "expires_in_ms",
                   kept->expires_ms - size_min(kept->expires_ms, clock_ms()));
}

void status_identify(const server *self, json_out *out)
{
    json_add_text(out, out->root, "version", CKPTD_VERSION);
    json_add_count(out, out->root, "protocol", PROTOCOL_VERSION);
    json_add_count(out, out->root, "pid", (uint64_t)getpid());
    json_add_text(out, out->root, "kind", server_kind(self));
}

void status_describe(const server *self, json_out *out)
{
    status_identify(self, out);
    json_add_text(out, out->root, "socket", self->door->place.socket.sun_path);
    json_add_count(out, out->root, "uptime_ms", clock_ms() - self->started_ms);
    json_add_flag(out, out->root, "draining", self->draining);
    json_add_count(out, out->root, "connections", self->connection_count);
    json_add_count(out, out->root, "workers", self->shared.worker_count);
    cJSON *memory = json_add_object(out, out->root, "memory");
    json_add_count(out, memory, "budget_bytes", self->config->memory_bytes);
    json_add_count(out, memory, "granted_bytes", self->granted_bytes);
    json_add_count(out, memory, "held_bytes", self->spare_bytes);
    cJSON *held = json_add_array(out, out->root, "held");
    const spare *kept = NULL;
    TAILQ_FOREACH (kept, &self->spares, link) {
        add_spare(kept, out, json_add_object(out, held, NULL));
    }
    cJSON *runs = json_add_array(out, out->root, "runs");
    const run *each = NULL;
    TAILQ_FOREACH (each, &self->runs, link) {
        add_run(each, out, json_add_object(out, runs, NULL));
    }
}

#include "daemon/monitor/status.h"

#include <inttypes.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/monitor/recorder.h"

/* The lists are written as text: a tree of their thousands of fields would hold up the loop. */
typedef struct entry {
    buffer *text;
    uint64_t now_ms;
} entry;

/* `key` is NULL in a list. */
static void add_raw(const entry *to, const char *key, const char *value)
{
    buffer *text = to->text;
    if (text->size > 0 && text->data[text->size - 1] != '{' && text->data[text->size - 1] != '[') {
        buffer_append(text, ",", 1);
    }
    if (key != NULL) {
        buffer_append(text, "\"", 1);
        buffer_append_text(text, key);
        buffer_append(text, "\":", 2);
    }
    buffer_append_text(text, value);
}

static void add_text(const entry *to, const char *key, const char *value)
{
    add_raw(to, key, "");
    json_quote(to->text, value);
}

static void add_flag(const entry *to, const char *key, bool value)
{
    add_raw(to, key, value ? "true" : "false");
}

static void add_count(const entry *to, const char *key, uint64_t value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, size_min(value, COUNT_LIMIT - 1));
    add_raw(to, key, digits);
}

static void add_count_if(const entry *to, const char *key, bool known, uint64_t value)
{
    if (known) {
        add_count(to, key, value);
    } else {
        add_raw(to, key, "null");
    }
}

static void add_step(const entry *to, const char *key, int64_t step)
{
    add_count_if(to, key, step >= 0, (uint64_t)step);
}

void status_add_step(json_out *out, cJSON *parent, const char *key, int64_t step)
{
    if (step >= 0) {
        json_add_count(out, parent, key, (uint64_t)step);
    } else {
        json_add_null(out, parent, key);
    }
}

static void add_writing(const entry *to, const save *work)
{
    if (work == NULL) {
        add_raw(to, "writing", "null");
        return;
    }
    add_raw(to, "writing", "{");
    add_step(to, "step", work->meta.step);
    add_count(to, "done_bytes", atomic_load(&work->done_bytes));
    add_count(to, "total_bytes", atomic_load(&work->total_bytes));
    add_count(to, "elapsed_ms", to->now_ms - work->started_ms);
    add_flag(to, "awaits_ranks",
             work->meta.ranks > 1 && (work->released || atomic_load(&work->part_written)));
    buffer_append_text(to->text, "}");
}

static void add_activity(const entry *to, const run *live)
{
    static const run none;
    live = live != NULL ? live : &none;
    add_count(to, "slots", live->slots);
    add_count(to, "slot_bytes", live->slot_bytes);
    add_count(to, "queued", live->queued);
    add_step(to, "memory_only_step", live->held == NULL ? -1 : live->held->meta.step);
    add_writing(to, session_current_save(live));
}

static void add_outcome(const entry *to, const char *key, const run_stats_outcome *outcome)
{
    add_raw(to, key, "{");
    add_step(to, "step", outcome->step);
    add_flag(to, "ok", outcome->code == CKPTD_OK);
    add_count(to, "age_ms", to->now_ms - outcome->time_ms);
    add_count(to, "duration_ms", outcome->duration_ms);
    add_count(to, "raw_bytes", outcome->raw_bytes);
    add_count(to, "stored_bytes", outcome->stored_bytes);
    add_count(to, "new_bytes", outcome->new_bytes);
    if (outcome->code != CKPTD_OK) {
        add_text(to, "code", ckptd_code_name(outcome->code));
    }
    buffer_append_text(to->text, "}");
}

static void add_history(const entry *to, const run_record *facts)
{
    add_raw(to, "history", "[");
    const uint64_t count = facts->outcome_count;
    for (uint64_t i = count - size_min(count, RUN_STATS_HISTORY); i < count; i++) {
        add_outcome(to, NULL, &facts->history[i % RUN_STATS_HISTORY]);
    }
    buffer_append_text(to->text, "]");
}

static void add_error(const entry *to, const run_stats_error *last)
{
    if (last->cause.code == CKPTD_OK) {
        add_raw(to, "last_error", "null");
        return;
    }
    add_raw(to, "last_error", "{");
    add_text(to, "code", ckptd_code_name(last->cause.code));
    add_text(to, "message", last->cause.message);
    add_count(to, "age_ms", to->now_ms - last->time_ms);
    add_step(to, "step", last->step);
    add_text(to, "source", last->from_client ? "client" : "daemon");
    buffer_append_text(to->text, "}");
}

static void add_saves(const entry *to, const run_record *facts)
{
    const run_stats_outcome *durable = &facts->last_durable;
    add_step(to, "last_accepted_step", facts->last_accepted_step);
    add_step(to, "last_staged_step", facts->last_staged_step);
    add_step(to, "last_durable_step", durable->step);
    add_count_if(to, "last_durable_age_ms", durable->step >= 0, to->now_ms - durable->time_ms);
    add_count_if(to, "unsaved_ms", run_stats_is_exposed(facts),
                 to->now_ms - facts->unsaved_since_ms);
    add_flag(to, "failing", run_stats_is_failing(facts));
    add_error(to, &facts->last_error);
    add_count(to, "saves_durable", facts->saves_durable);
    add_count(to, "saves_failed", facts->saves_failed);
    add_count(to, "saves_skipped", facts->saves_skipped);
    add_count(to, "busy_waits", facts->busy_waits);
    add_count(to, "written_bytes", recorder_run_bytes(facts));
    add_count_if(to, "last_stall_us", facts->stall_count > 0, facts->last_stall_us);
    if (durable->step >= 0) {
        add_outcome(to, "last_save", durable);
    } else {
        add_raw(to, "last_save", "null");
    }
}

/* `live` is NULL for a run that has ended. */
static void add_run(const entry *to, const run_record *facts, const run *live, bool with_history)
{
    add_raw(to, NULL, "{");
    add_text(to, "path", facts->path);
    add_count(to, "pid", (uint64_t)(live != NULL ? live->pid : facts->pid));
    add_count(to, "epoch", live != NULL ? live->storage.epoch_number : facts->epoch);
    add_count(to, "rank", facts->rank);
    add_count(to, "ranks", live != NULL ? live->storage.ranks : facts->ranks);
    add_flag(to, "connected", live != NULL && !live->finishing);
    if (live != NULL) {
        add_raw(to, "ended", "null");
    } else {
        add_text(to, "ended", run_stats_ending_name(facts->ending));
    }
    add_count(to, "opened_age_ms", to->now_ms - facts->opened_ms);
    add_count_if(to, "ended_age_ms", live == NULL, to->now_ms - facts->ended_ms);
    add_activity(to, live);
    add_saves(to, facts);
    if (with_history) {
        add_history(to, facts);
    }
    buffer_append_text(to->text, "}");
}

/* Closes the list, and moves it to the reply. */
static void end_list(const entry *list, json_out *out, const char *key)
{
    buffer *text = list->text;
    buffer_append_text(text, "]");
    if (!text->failed) {
        text_repair_utf8(text->data);
    }
    out->failed |= text->failed || cJSON_AddRawToObject(out->root, key, text->data) == NULL;
    buffer_free(text);
}

static void add_runs(const entry *to, const server *self, bool with_history, json_out *out)
{
    add_raw(to, NULL, "[");
    const run *each = NULL;
    TAILQ_FOREACH (each, &self->runs, link) {
        add_run(to, each->facts, each, with_history);
    }
    end_list(to, out, "runs");
    add_raw(to, NULL, "[");
    const record_list *records = &self->monitoring.records;
    for (size_t i = 0; i < records->count; i++) {
        if (records->items[i]->ending != RUN_STATS_OPEN) {
            add_run(to, records->items[i], NULL, with_history);
        }
    }
    end_list(to, out, "ended");
}

static void add_memory(const entry *to, const server *self, json_out *out)
{
    cJSON *memory = json_add_object(out, out->root, "memory");
    json_add_count(out, memory, "budget_bytes", self->config->memory_bytes);
    json_add_count(out, memory, "granted_bytes", self->granted_bytes);
    json_add_count(out, memory, "held_bytes", self->spare_bytes);
    add_raw(to, NULL, "[");
    const spare *kept = NULL;
    TAILQ_FOREACH (kept, &self->spares, link) {
        add_raw(to, NULL, "{");
        add_text(to, "path", kept->path);
        add_step(to, "step", kept->memory.step);
        add_count(to, "size_bytes", kept->memory.size_bytes);
        add_count(to, "expires_in_ms", kept->expires_ms - size_min(kept->expires_ms, to->now_ms));
        buffer_append_text(to->text, "}");
    }
    end_list(to, out, "held");
}

void status_identify(const server *self, json_out *out)
{
    json_add_text(out, out->root, "version", CKPTD_VERSION);
    json_add_count(out, out->root, "protocol", PROTOCOL_VERSION);
    json_add_count(out, out->root, "pid", (uint64_t)getpid());
    json_add_text(out, out->root, "kind", server_kind(self));
}

void status_describe(const server *self, bool with_history, json_out *out)
{
    buffer text = {0};
    const entry to = {&text, clock_ms()};
    status_identify(self, out);
    json_add_text(out, out->root, "socket", self->door->place.socket.sun_path);
    json_add_text(out, out->root, "user", self->monitoring.user);
    json_add_count(out, out->root, "uid", geteuid());
    json_add_count(out, out->root, "uptime_ms", to.now_ms - self->started_ms);
    json_add_flag(out, out->root, "draining", self->draining);
    json_add_count(out, out->root, "connections", self->connection_count);
    json_add_count(out, out->root, "workers", self->shared.worker_count);
    json_add_count(out, out->root, "written_bytes", recorder_daemon_bytes(self));
    add_memory(&to, self, out);
    add_runs(&to, self, with_history, out);
}

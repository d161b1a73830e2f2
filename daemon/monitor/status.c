#include "daemon/monitor/status.h"

#include <inttypes.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/text.h"

/* The lists are written as text: a tree of their thousands of fields would hold up the loop. */
typedef struct status_writer {
    buffer *text;
    uint64_t now_ms;
} status_writer;

/* `key` is NULL in a list. */
static void add_raw(const status_writer *to, const char *key, const char *value)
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

static void add_text(const status_writer *to, const char *key, const char *value)
{
    add_raw(to, key, "");
    json_quote(to->text, value);
}

static void add_flag(const status_writer *to, const char *key, bool value)
{
    add_raw(to, key, value ? "true" : "false");
}

static void add_count(const status_writer *to, const char *key, uint64_t value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, size_min(value, COUNT_LIMIT - 1));
    add_raw(to, key, digits);
}

static void add_count_if(const status_writer *to, const char *key, bool known, uint64_t value)
{
    if (known) {
        add_count(to, key, value);
    } else {
        add_raw(to, key, "null");
    }
}

static void add_step(const status_writer *to, const char *key, int64_t step)
{
    add_count_if(to, key, step >= 0, (uint64_t)step);
}

static void add_writing(const status_writer *to, const job *work)
{
    if (work == NULL) {
        add_raw(to, "writing", "null");
        return;
    }
    add_raw(to, "writing", "{");
    add_step(to, "step", job_step(work));
    if (job_lone_file_name(work) != NULL) {
        add_text(to, "file", job_lone_file_name(work));
    }
    add_count(to, "done_bytes", atomic_load(&work->progress.done_bytes));
    add_count(to, "total_bytes", atomic_load(&work->progress.total_bytes));
    add_count(to, "elapsed_ms", to->now_ms - work->started_ms);
    add_flag(to, "awaits_ranks",
             work->state == JOB_PART_STORED || atomic_load(&work->progress.part_stored));
    buffer_append_text(to->text, "}");
}

static void add_activity(const status_writer *to, const session *live)
{
    static const session none;
    if (live == NULL) {
        live = &none;
    }
    const job *held = live->queue.held;
    add_count(to, "slots", live->reserved.slots);
    add_count(to, "slot_bytes", live->reserved.slot_bytes);
    add_count(to, "queued", live->queue.count);
    add_step(to, "memory_only_step", held == NULL ? -1 : job_step(held));
    add_writing(to, session_current_save(live));
}

static void add_outcome(const status_writer *to, const char *key, const run_stats_outcome *outcome)
{
    add_raw(to, key, "{");
    add_step(to, "step", outcome->step);
    if (outcome->file.text[0] != '\0') {
        add_text(to, "file", outcome->file.text);
    }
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

static void add_history(const status_writer *to, const run_stats *stats)
{
    add_raw(to, "history", "[");
    const uint64_t count = stats->outcome_count;
    for (uint64_t i = count - size_min(count, RUN_STATS_HISTORY); i < count; i++) {
        add_outcome(to, NULL, &stats->history[i % RUN_STATS_HISTORY]);
    }
    buffer_append_text(to->text, "]");
}

static void add_error(const status_writer *to, const run_stats_error *last)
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

static void add_saves(const status_writer *to, const run_stats *stats)
{
    const run_stats_outcome *durable = &stats->last_durable;
    add_step(to, "last_accepted_step", stats->last_accepted_step);
    add_step(to, "last_staged_step", stats->last_staged_step);
    add_step(to, "last_durable_step", durable->step);
    add_count_if(to, "last_durable_age_ms", durable->step >= 0, to->now_ms - durable->time_ms);
    add_count_if(to, "unsaved_ms", run_stats_is_exposed(stats),
                 to->now_ms - stats->unsaved_since_ms);
    add_flag(to, "failing", run_stats_is_failing(stats));
    add_error(to, &stats->last_error);
    add_count(to, "saves_durable", stats->saves_durable);
    add_count(to, "saves_failed", stats->saves_failed);
    add_count(to, "saves_skipped", stats->saves_skipped);
    add_count(to, "busy_waits", stats->busy_waits);
    add_count(to, "written_bytes", recorder_run_bytes(stats));
    add_count_if(to, "last_stall_us", stats->stall_count > 0, stats->last_stall_us);
    if (durable->step >= 0) {
        add_outcome(to, "last_save", durable);
    } else {
        add_raw(to, "last_save", "null");
    }
}

/* `live` is NULL for a run that has ended. */
static void add_run(const status_writer *to, const run_stats *stats, const session *live,
                    bool with_history)
{
    add_raw(to, NULL, "{");
    add_text(to, "path", stats->path);
    add_flag(to, "only_files", stats->only_files);
    add_count(to, "pid", (uint64_t)(live != NULL ? live->pid : stats->pid));
    add_count(to, "epoch", live != NULL ? live->runner.id.epoch : stats->epoch);
    add_count(to, "rank", stats->rank);
    add_count(to, "ranks", live != NULL ? live->runner.id.ranks : stats->ranks);
    add_flag(to, "connected", live != NULL && live->state == SESSION_ATTACHED);
    if (live != NULL) {
        add_raw(to, "ended", "null");
    } else {
        add_text(to, "ended", run_stats_ending_name(stats->ending));
    }
    add_count(to, "opened_age_ms", to->now_ms - stats->opened_ms);
    add_count_if(to, "ended_age_ms", live == NULL, to->now_ms - stats->ended_ms);
    add_count_if(to, "damaged_checkpoints", live != NULL && stats->rank == 0,
                 live != NULL ? live->damaged_count : 0);
    add_activity(to, live);
    add_saves(to, stats);
    if (with_history) {
        add_history(to, stats);
    }
    buffer_append_text(to->text, "}");
}

/* Closes the list, and moves it to the reply. */
static void end_list(const status_writer *list, json_out *out, const char *key)
{
    buffer *text = list->text;
    buffer_append_text(text, "]");
    if (!text->failed) {
        text_repair_utf8(text->data);
    }
    out->failed |= text->failed || cJSON_AddRawToObject(out->root, key, text->data) == NULL;
    buffer_free(text);
}

static void add_runs(const status_writer *to, const recorder *self, bool with_history,
                     json_out *out)
{
    add_raw(to, NULL, "[");
    const recorded_session *each = NULL;
    TAILQ_FOREACH (each, &self->sessions, link) {
        add_run(to, each->stats, each->source, with_history);
    }
    end_list(to, out, "runs");
    add_raw(to, NULL, "[");
    const run_stats_list *records = &self->runs;
    for (size_t i = 0; i < records->count; i++) {
        if (records->items[i]->ending != RUN_STATS_OPEN) {
            add_run(to, records->items[i], NULL, with_history);
        }
    }
    end_list(to, out, "ended");
}

static void add_memory(const status_writer *to, const budget *self, json_out *out)
{
    cJSON *memory = json_add_object(out, out->root, "memory");
    json_add_count(out, memory, "budget_bytes", self->limit_bytes);
    json_add_count(out, memory, "granted_bytes", self->granted_bytes);
    json_add_count(out, memory, "held_bytes", self->cache->size_bytes);
    add_raw(to, NULL, "[");
    const cache_entry *each = NULL;
    TAILQ_FOREACH (each, &self->cache->entries, link) {
        add_raw(to, NULL, "{");
        add_text(to, "path", each->path);
        add_step(to, "step", each->kept->slot.step);
        add_count(to, "size_bytes", each->kept->slot.size_bytes);
        add_count(to, "expires_in_ms", each->expires_ms - size_min(each->expires_ms, to->now_ms));
        buffer_append_text(to->text, "}");
    }
    end_list(to, out, "held");
}

void status_encode_reply(const daemon_view *view, bool with_history, buffer *line)
{
    buffer text = {0};
    const status_writer to = {&text, clock_ms()};
    json_out out = reply_build(&(reply_message){REQUEST_STATUS, .status = {view->identity}});
    json_add_text(&out, out.root, "socket", view->socket_path);
    json_add_text(&out, out.root, "user", view->user);
    json_add_count(&out, out.root, "uid", geteuid());
    json_add_count(&out, out.root, "uptime_ms", to.now_ms - view->started_ms);
    json_add_flag(&out, out.root, "draining", server_is_stopping(*view->state));
    json_add_count(&out, out.root, "connections", *view->connection_count);
    json_add_count(&out, out.root, "workers", view->worker_count);
    json_add_count(&out, out.root, "written_bytes", recorder_daemon_bytes(view->recorded));
    add_memory(&to, view->memory, &out);
    add_runs(&to, view->recorded, with_history, &out);
    json_end(&out, line);
}

#include "client/cli/top/view.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "client/cli/node/reply_fields.h"
#include "client/cli/node/run_table.h"
#include "client/cli/ui/alloc.h"
#include "client/cli/ui/output.h"

enum { MEMORY_BAR_WIDTH = 10, PRINTED_OUTCOMES = 10, MIN_ROWS_FOR_GAP = 10 };

typedef struct outcome {
    const run_row *owner;
    const cJSON *save;
    uint64_t age_ms;
} outcome;

static void take_sample(write_rates *history, const daemon_answer *daemon)
{
    const uint64_t pid = field_count(daemon->reply, "pid");
    const uint64_t written_bytes = field_count(daemon->reply, "written_bytes");
    if (daemon->reply == NULL || history->time_ms == 0 || pid != history->pid) {
        *history = (write_rates){.place = daemon->place, .pid = pid};
    } else if (daemon->time_ms > history->time_ms) {
        memmove(history->rates, history->rates + 1,
                sizeof history->rates - sizeof history->rates[0]);
        const uint64_t rise = written_bytes - size_min(history->written_bytes, written_bytes);
        history->rates[VIEW_SAMPLES - 1] = rise * 1000 / (daemon->time_ms - history->time_ms);
        history->has_rate = true;
    }
    history->time_ms = daemon->reply != NULL ? daemon->time_ms : 0;
    history->written_bytes = written_bytes;
}

void view_measure(view_state *self, const discovery *source)
{
    const view_state before = *self;
    *self = (view_state){.scrolled = before.scrolled};
    for (size_t i = 0; i < source->answers.count; i++) {
        const daemon_answer *daemon = &source->answers.items[i];
        write_rates history = {0};
        for (size_t j = 0; j < before.daemons.count; j++) {
            const write_rates *known = &before.daemons.items[j];
            if (strcmp(known->place.socket.sun_path, daemon->place.socket.sun_path) == 0) {
                history = *known;
            }
        }
        take_sample(&history, daemon);
        alloc_push(&self->daemons, history);
    }
    free(before.daemons.items);
}

static void draw_daemon(line_buffer *out, const daemon_answer *daemon, const write_rates *history)
{
    const cJSON *status = daemon->reply;
    const cJSON *memory = field(status, "memory");
    const uint64_t used = field_count(memory, "granted_bytes") + field_count(memory, "held_bytes");
    line_buffer_put(out, STYLE_BOLD, "%s", daemon->user.text);
    line_buffer_put(out, STYLE_WARNING, "%s", field_flag(status, "draining") ? " draining" : "");
    line_buffer_put(out, STYLE_DIM, "  pid %s, %.16s, up %s, on %s",
                    field_digits(status, "pid").text, field_text(status, "kind"),
                    field_duration(status, "uptime_ms").text, daemon->place.socket.sun_path);
    line_buffer_end_line(out);
    line_buffer_put(out, STYLE_PLAIN, "  memory ");
    if (out->columns >= 72) {
        line_buffer_bar(out, STYLE_GOOD, MEMORY_BAR_WIDTH, used,
                        field_count(memory, "budget_bytes"));
        line_buffer_skip(out, 1);
    }
    line_buffer_put(out, STYLE_PLAIN, "%s of %s", text_size(used).text,
                    field_size(memory, "budget_bytes").text);
    if (history->has_rate && line_buffer_room(out) >= sizeof "  writing 999.9 MiB/s") {
        line_buffer_put(out, STYLE_PLAIN, "  writing %9s/s",
                        text_size(history->rates[VIEW_SAMPLES - 1]).text);
        line_buffer_skip(out, 1);
        const size_t count = size_min(line_buffer_room(out), VIEW_SAMPLES);
        line_buffer_chart(out, STYLE_GOOD, history->rates + VIEW_SAMPLES - count, count);
    }
    line_buffer_end_line(out);
}

static int compare_ages(const void *left, const void *right)
{
    return COMPARE(((const outcome *)left)->age_ms, ((const outcome *)right)->age_ms);
}

static void draw_outcome(line_buffer *out, const outcome *each, size_t path_width, int step_width)
{
    const cJSON *save = each->save;
    line_buffer_put(out, STYLE_DIM, "%7s ago  ", text_duration(each->age_ms).text);
    line_buffer_cell(out, STYLE_PLAIN, 'p', path_width, each->owner->path);
    line_buffer_put(out, STYLE_PLAIN, "  step %*s  ", step_width,
                    field_step(each->owner->run, save, "step").text);
    if (!field_flag(save, "ok")) {
        line_buffer_put(out, STYLE_BAD, "failed%s: %s", field_rank(each->owner->run).text,
                        field_text(save, "code"));
    } else {
        line_buffer_put(out, STYLE_GOOD, "%9s", field_size(save, "raw_bytes").text);
        if (line_buffer_room(out) >= sizeof " in 12m 05s") {
            line_buffer_put(out, STYLE_PLAIN, " in %s", field_duration(save, "duration_ms").text);
        }
        if (line_buffer_room(out) >= sizeof ", 999.9 MiB stored") {
            line_buffer_put(out, STYLE_PLAIN, ", %s stored", field_size(save, "stored_bytes").text);
        }
        if (cJSON_IsString(field(save, "file"))) {
            line_buffer_put(out, STYLE_PLAIN, "  %s", field_text(save, "file"));
        }
    }
    line_buffer_end_line(out);
}

/* A durable save is the same for all ranks, so only the first rank's is listed. */
static void draw_recent(line_buffer *out, const health_report *report, size_t most)
{
    ARRAY(outcome) all = {0};
    size_t path_width = 0;
    size_t step_width = 0;
    for (size_t i = 0; i < report->rows.count; i++) {
        const run_row *row = &report->rows.items[i];
        const bool is_first =
            i == 0 || row[-1].daemon != row->daemon || strcmp(row[-1].path, row->path) != 0;
        path_width = size_max(path_width, line_buffer_width(row->path));
        for (const cJSON *save = field_first(row->run, "history"); save; save = save->next) {
            const outcome each = {row, save, field_count(save, "age_ms")};
            step_width = size_max(step_width, strlen(field_digits(save, "step").text));
            if (is_first || !field_flag(save, "ok")) {
                alloc_push(&all, each);
            }
        }
    }
    if (all.count > 0 && most > 0) {
        qsort(all.items, all.count, sizeof *all.items, compare_ages);
        line_buffer_end_line(out);
        line_buffer_put(out, STYLE_BOLD, "RECENT SAVES");
        line_buffer_end_line(out);
        for (size_t i = 0; i < size_min(all.count, most); i++) {
            draw_outcome(out, &all.items[i], size_min(path_width, out->columns / 4),
                         (int)step_width);
        }
    }
    free(all.items);
}

/* Runs come first, since a short screen may have room for nothing else. */
static void draw_body(const view_state *self, const health_report *report, line_buffer *body,
                      size_t rows)
{
    run_table_draw(body, report, true);
    run_table_draw_errors(body, report);
    const discovery *source = report->source;
    if (body->line_count > 0) {
        line_buffer_end_line(body);
    }
    for (size_t i = 0; i < source->answers.count; i++) {
        const daemon_answer *daemon = &source->answers.items[i];
        if (daemon->reply != NULL) {
            draw_daemon(body, daemon, &self->daemons.items[i]);
        } else {
            run_table_draw_unanswered(body, daemon);
        }
    }
    draw_recent(body, report,
                rows == LINE_BUFFER_UNBOUNDED ? PRINTED_OUTCOMES
                                              : rows - size_min(rows, body->line_count + 2));
}

static void draw_footer(line_buffer *out, size_t below, bool is_scrolled)
{
    char clock[sizeof "00:00:00"] = "";
    const time_t now = time(NULL);
    struct tm parts;
    if (localtime_r(&now, &parts) != NULL) {
        strftime(clock, sizeof clock, "%H:%M:%S", &parts);
    }
    line_buffer_put(out, STYLE_DIM, "q quits");
    if (below == 0 && is_scrolled) {
        line_buffer_put(out, STYLE_DIM, ", arrows scroll");
    } else if (below > 0) {
        line_buffer_put(out, STYLE_DIM, ", %zu more line%s, arrows scroll", below,
                        output_plural(below));
    }
    if (line_buffer_room(out) >= sizeof clock) {
        line_buffer_cell(out, STYLE_DIM, 'r', line_buffer_room(out), clock);
    }
    line_buffer_end_line(out);
}

void view_draw(view_state *self, const health_report *report, line_buffer *out, size_t rows)
{
    line_buffer body = *out;
    line_buffer_put(out, report->style, "%s", report->verdict.data);
    line_buffer_end_line(out);
    if (rows >= MIN_ROWS_FOR_GAP) {
        line_buffer_end_line(out);
    }
    if (rows == LINE_BUFFER_UNBOUNDED) {
        draw_body(self, report, &body, rows);
        line_buffer_copy(out, &body, 0, body.line_count);
        buffer_free(&body.text);
        return;
    }
    const bool has_footer = rows > 3;
    const size_t room = rows - out->line_count - has_footer;
    draw_body(self, report, &body, room);
    const size_t hidden = body.line_count - size_min(body.line_count, room);
    self->scrolled = size_min(self->scrolled, hidden);
    const size_t heading = report->rows.count > self->scrolled && room > 1; /* it stays */
    line_buffer_copy(out, &body, 0, heading);
    line_buffer_copy(out, &body, self->scrolled + heading, room - heading);
    while (out->line_count < rows - has_footer) {
        line_buffer_end_line(out);
    }
    if (has_footer) {
        draw_footer(out, hidden - self->scrolled, self->scrolled > 0);
    }
    buffer_free(&body.text);
}

#include "client/cli/top/view.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "client/cli/node/reply_fields.h"
#include "client/cli/node/run_table.h"
#include "client/cli/ui/output.h"

enum { MEMORY_BAR_WIDTH = 10, PRINTED_OUTCOMES = 10, ROOMY_ROWS = 10 };

typedef struct outcome {
    const member *owner;
    const cJSON *save;
    uint64_t age_ms;
} outcome;

static void take_sample(meter *gauge, const answer *daemon)
{
    const uint64_t pid = field_count(daemon->reply, "pid");
    const uint64_t written_bytes = field_count(daemon->reply, "written_bytes");
    if (daemon->reply == NULL || gauge->time_ms == 0 || pid != gauge->pid) {
        *gauge = (meter){.place = daemon->place, .pid = pid};
    } else if (daemon->time_ms > gauge->time_ms) {
        memmove(gauge->rates, gauge->rates + 1, sizeof gauge->rates - sizeof gauge->rates[0]);
        const uint64_t rise = written_bytes - size_min(gauge->written_bytes, written_bytes);
        gauge->rates[VIEW_SAMPLES - 1] = rise * 1000 / (daemon->time_ms - gauge->time_ms);
        gauge->has_rate = true;
    }
    gauge->time_ms = daemon->reply != NULL ? daemon->time_ms : 0;
    gauge->written_bytes = written_bytes;
}

void view_measure(board *self, const survey *source)
{
    const board before = *self;
    *self = (board){.scrolled = before.scrolled};
    for (size_t i = 0; i < source->answers.count; i++) {
        const answer *daemon = &source->answers.items[i];
        meter gauge = {0};
        for (size_t j = 0; j < before.meters.count; j++) {
            const meter *known = &before.meters.items[j];
            if (strcmp(known->place.socket.sun_path, daemon->place.socket.sun_path) == 0) {
                gauge = *known;
            }
        }
        take_sample(&gauge, daemon);
        if (!array_push(&self->meters, gauge)) {
            output_allocated(NULL);
        }
    }
    free(before.meters.items);
}

void view_draw_silence(canvas *page, const answer *daemon)
{
    static const struct {
        const char *name;
        tint colour;
        const char *cause; /* NULL for the error's message */
    } reasons[] = {[DAEMON_AWAITED] = {"asking", TINT_DIM, "has not answered yet"},
                   [DAEMON_IDLE] = {"idle", TINT_DIM, "is a service that the first save starts"},
                   [DAEMON_STALE] = {"stale", TINT_WARNING, "was left by a daemon that was killed"},
                   [DAEMON_ABSENT] = {"absent", TINT_DIM, "has no daemon"},
                   [DAEMON_HUNG] = {"HUNG", TINT_BAD, NULL},
                   [DAEMON_REFUSED] = {"REFUSED", TINT_BAD, NULL},
                   [DAEMON_BROKEN] = {"BROKEN", TINT_BAD, NULL}};
    const daemon_state state = health_of_daemon(daemon);
    line_buffer_cell(page, reasons[state].colour, 'l', sizeof "REFUSED", reasons[state].name);
    if (reasons[state].cause != NULL) {
        line_buffer_put(page, TINT_PLAIN, "%s %s", daemon->place.socket.sun_path,
                        reasons[state].cause);
    } else {
        line_buffer_put(page, TINT_PLAIN, "%s", daemon->error.message);
    }
    line_buffer_end_line(page);
}

static void draw_daemon(canvas *page, const answer *daemon, const meter *gauge)
{
    const cJSON *status = daemon->reply;
    const cJSON *memory = field(status, "memory");
    const uint64_t used = field_count(memory, "granted_bytes") + field_count(memory, "held_bytes");
    line_buffer_put(page, TINT_BOLD, "%s", daemon->user.text);
    line_buffer_put(page, TINT_WARNING, "%s", field_flag(status, "draining") ? " draining" : "");
    line_buffer_put(page, TINT_DIM, "  pid %s, %.16s, up %s, on %s",
                    field_digits(status, "pid").text, field_text(status, "kind"),
                    field_duration(status, "uptime_ms").text, daemon->place.socket.sun_path);
    line_buffer_end_line(page);
    line_buffer_put(page, TINT_PLAIN, "  memory ");
    if (page->columns >= 72) {
        line_buffer_bar(page, TINT_GOOD, MEMORY_BAR_WIDTH, used,
                        field_count(memory, "budget_bytes"));
        line_buffer_skip(page, 1);
    }
    line_buffer_put(page, TINT_PLAIN, "%s of %s", text_size(used).text,
                    field_size(memory, "budget_bytes").text);
    if (gauge->has_rate && page->columns - page->used >= sizeof "  writing 999.9 MiB/s") {
        line_buffer_put(page, TINT_PLAIN, "  writing %9s/s",
                        text_size(gauge->rates[VIEW_SAMPLES - 1]).text);
        line_buffer_skip(page, 1);
        const size_t count = size_min(page->columns - page->used, VIEW_SAMPLES);
        line_buffer_chart(page, TINT_GOOD, gauge->rates + VIEW_SAMPLES - count, count);
    }
    line_buffer_end_line(page);
}

static int compare_ages(const void *left, const void *right)
{
    return COMPARE(((const outcome *)left)->age_ms, ((const outcome *)right)->age_ms);
}

static void draw_outcome(canvas *page, const outcome *each, size_t path_width, int step_width)
{
    const cJSON *save = each->save;
    line_buffer_put(page, TINT_DIM, "%7s ago  ", text_duration(each->age_ms).text);
    line_buffer_cell(page, TINT_PLAIN, 'p', path_width, each->owner->path);
    line_buffer_put(page, TINT_PLAIN, "  step %*s  ", step_width, field_digits(save, "step").text);
    if (!field_flag(save, "ok")) {
        line_buffer_put(page, TINT_BAD, "failed%s: %s", field_rank(each->owner->run).text,
                        field_text(save, "code"));
    } else {
        line_buffer_put(page, TINT_GOOD, "%9s", field_size(save, "raw_bytes").text);
        if (page->columns - page->used >= sizeof " in 12m 05s") {
            line_buffer_put(page, TINT_PLAIN, " in %s", field_duration(save, "duration_ms").text);
        }
        if (page->columns - page->used >= sizeof ", 999.9 MiB stored") {
            line_buffer_put(page, TINT_PLAIN, ", %s stored", field_size(save, "stored_bytes").text);
        }
    }
    line_buffer_end_line(page);
}

/* A durable save is the same for all ranks, so only the first rank's is listed. */
static void draw_recent(canvas *page, const health *judged, size_t most)
{
    ARRAY(outcome) all = {0};
    size_t path_width = 0;
    size_t step_width = 0;
    for (size_t i = 0; i < judged->members.count; i++) {
        const member *row = &judged->members.items[i];
        const bool is_first =
            i == 0 || row[-1].daemon != row->daemon || strcmp(row[-1].path, row->path) != 0;
        path_width = size_max(path_width, line_buffer_width(row->path));
        for (const cJSON *save = field_first(row->run, "history"); save; save = save->next) {
            const outcome each = {row, save, field_count(save, "age_ms")};
            step_width = size_max(step_width, strlen(field_digits(save, "step").text));
            if ((is_first || !field_flag(save, "ok")) && !array_push(&all, each)) {
                output_allocated(NULL);
            }
        }
    }
    if (all.count > 0 && most > 0) {
        qsort(all.items, all.count, sizeof *all.items, compare_ages);
        line_buffer_end_line(page);
        line_buffer_put(page, TINT_BOLD, "RECENT SAVES");
        line_buffer_end_line(page);
        for (size_t i = 0; i < size_min(all.count, most); i++) {
            draw_outcome(page, &all.items[i], size_min(path_width, page->columns / 4),
                         (int)step_width);
        }
    }
    free(all.items);
}

/* Runs come first, since a short screen may have room for nothing else. */
static void draw_body(const board *self, const health *judged, canvas *body, size_t rows)
{
    run_table_draw(body, judged, true);
    run_table_draw_errors(body, judged);
    const survey *source = judged->source;
    if (body->line_count > 0) {
        line_buffer_end_line(body);
    }
    for (size_t i = 0; i < source->answers.count; i++) {
        const answer *daemon = &source->answers.items[i];
        if (daemon->reply != NULL) {
            draw_daemon(body, daemon, &self->meters.items[i]);
        } else {
            view_draw_silence(body, daemon);
        }
    }
    draw_recent(body, judged,
                rows == LINE_BUFFER_UNBOUNDED ? PRINTED_OUTCOMES
                                              : rows - size_min(rows, body->line_count + 2));
}

static void draw_footer(canvas *page, size_t below, bool is_scrolled)
{
    char clock[sizeof "00:00:00"] = "";
    const time_t now = time(NULL);
    struct tm parts;
    if (localtime_r(&now, &parts) != NULL) {
        strftime(clock, sizeof clock, "%H:%M:%S", &parts);
    }
    line_buffer_put(page, TINT_DIM, "q quits");
    if (below == 0 && is_scrolled) {
        line_buffer_put(page, TINT_DIM, ", arrows scroll");
    } else if (below > 0) {
        line_buffer_put(page, TINT_DIM, ", %zu more line%s, arrows scroll", below,
                        output_plural(below));
    }
    if (page->columns - page->used >= sizeof clock) {
        line_buffer_cell(page, TINT_DIM, 'r', page->columns - page->used, clock);
    }
    line_buffer_end_line(page);
}

void view_draw(board *self, const health *judged, canvas *page, size_t rows)
{
    canvas body = *page;
    line_buffer_put(page, judged->colour, "%s", judged->verdict.data);
    line_buffer_end_line(page);
    if (rows >= ROOMY_ROWS) {
        line_buffer_end_line(page);
    }
    if (rows == LINE_BUFFER_UNBOUNDED) {
        draw_body(self, judged, &body, rows);
        line_buffer_copy(page, &body, 0, body.line_count);
        buffer_free(&body.text);
        return;
    }
    const bool has_footer = rows > 3;
    const size_t room = rows - page->line_count - has_footer;
    draw_body(self, judged, &body, room);
    const size_t hidden = body.line_count - size_min(body.line_count, room);
    self->scrolled = size_min(self->scrolled, hidden);
    const size_t heading = judged->members.count > self->scrolled && room > 1; /* it stays */
    line_buffer_copy(page, &body, 0, heading);
    line_buffer_copy(page, &body, self->scrolled + heading, room - heading);
    while (page->line_count < rows - has_footer) {
        line_buffer_end_line(page);
    }
    if (has_footer) {
        draw_footer(page, hidden - self->scrolled, self->scrolled > 0);
    }
    buffer_free(&body.text);
}

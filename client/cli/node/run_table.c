#include "client/cli/node/run_table.h"

#include <string.h>

#include "client/cli/node/reply_fields.h"

typedef enum column {
    STATE,
    USER,
    RUN,
    RANK,
    PID,
    DURABLE,
    AGE,
    STAGED,
    QUEUE,
    SAVES,
    FAILED,
    SIZE,
    TOOK,
    STALL,
    NOW,
    COLUMN_COUNT
} column;

enum {
    GAP = 2,
    BAR_WIDTH = 10,
    LIVE_NOW_WIDTH = sizeof "100% 999.9 MiB/s" + BAR_WIDTH,
    PERCENT_WIDTH = sizeof "100%" - 1,
    ERROR_LINES = 4,
    WANTED_RUN_WIDTH = 22,
    MIN_RUN_WIDTH = 10,
    MAX_RUN_WIDTH = 200
};

static const struct {
    const char *title;
    char alignment;
    size_t live_width; /* the least, for one whose text keeps changing */
} columns[] = {
    [STATE] = {"STATE", 'l', 7}, [USER] = {"USER", 'l', 0},     [RUN] = {"RUN", 'p', 0},
    [RANK] = {"RANK", 'r', 0},   [PID] = {"PID", 'r', 0},       [DURABLE] = {"DURABLE", 'r', 0},
    [AGE] = {"AGE", 'r', 7},     [STAGED] = {"STAGED", 'r', 0}, [QUEUE] = {"QUEUE", 'r', 0},
    [SAVES] = {"SAVES", 'r', 0}, [FAILED] = {"FAILED", 'r', 0}, [SIZE] = {"SIZE", 'r', 0},
    [TOOK] = {"TOOK", 'r', 6},   [STALL] = {"STALL", 'r', 7},   [NOW] = {"NOW", 'l', 0}};

/* The order in which columns give way. Those from USER on do only once paths have shrunk. */
static const column drop_order[] = {PID,    STALL, TOOK, SIZE, SAVES,   QUEUE, STAGED,
                                    FAILED, USER,  NOW,  RANK, DURABLE, AGE};

static short_text describe_stall(const cJSON *run)
{
    const uint64_t stall_us = field_count(run, "last_stall_us");
    short_text out = {"-"};
    if (stall_us >= 10000) {
        out = text_duration(stall_us / 1000);
    } else if (field_is_number(run, "last_stall_us")) {
        snprintf(out.text, sizeof out.text, "%.1f ms", (double)stall_us / 1000);
    }
    return out;
}

static unsigned percent_of(const cJSON *writing)
{
    const uint64_t total = size_max(field_count(writing, "total_bytes"), 1);
    return (unsigned)(100 * size_min(field_count(writing, "done_bytes"), total) / total);
}

static short_text describe_activity(const cJSON *run)
{
    const cJSON *writing = field(run, "writing");
    short_text out = {""};
    if (field_flag(writing, "awaits_ranks")) {
        snprintf(out.text, sizeof out.text, "%.15s awaits ranks",
                 field_digits(writing, "step").text);
    } else if (cJSON_IsString(field(writing, "file"))) {
        snprintf(out.text, sizeof out.text, "writing a file, %u%%", percent_of(writing));
    } else if (cJSON_IsObject(writing)) {
        snprintf(out.text, sizeof out.text, "writing %.15s, %u%%",
                 field_digits(writing, "step").text, percent_of(writing));
    } else if (field_is_number(run, "memory_only_step")) {
        snprintf(out.text, sizeof out.text, "%.15s in memory",
                 field_digits(run, "memory_only_step").text);
    } else if (field_is_number(run, "ended_age_ms")) {
        snprintf(out.text, sizeof out.text, "ended %.15s ago",
                 field_duration(run, "ended_age_ms").text);
    }
    return out;
}

static short_text describe_number(const run_row *row, column which)
{
    static const char *const counts[COLUMN_COUNT] = {
        [PID] = "pid",      [DURABLE] = "last_durable_step", [STAGED] = "last_staged_step",
        [QUEUE] = "queued", [SAVES] = "saves_durable",       [FAILED] = "saves_failed"};
    short_text out;
    switch (which) {
    case RANK:
        snprintf(out.text, sizeof out.text, "%" PRIu64 "/%" PRIu64, row->rank,
                 field_count(row->run, "ranks"));
        return out;
    case DURABLE:
    case STAGED:
        return field_step(row->run, row->run, counts[which]);
    case AGE:
        return field_duration(row->run, "last_durable_age_ms");
    case SIZE:
        return field_size(field(row->run, "last_save"), "raw_bytes");
    case TOOK:
        return field_duration(field(row->run, "last_save"), "duration_ms");
    case STALL:
        return describe_stall(row->run);
    case NOW:
        return describe_activity(row->run);
    default:
        return field_digits(row->run, counts[which]);
    }
}

static const char *describe(const run_row *row, column which, short_text *space)
{
    switch (which) {
    case STATE:
        return health_name(row->state);
    case USER:
        return row->daemon->user.text;
    case RUN:
        return row->path;
    default:
        *space = describe_number(row, which);
        return space->text;
    }
}

static void measure(size_t line_width, const health_report *report, bool is_live, size_t *widths)
{
    bool has_ranks = false;
    for (size_t i = 0; i < report->rows.count; i++) {
        const run_row *row = &report->rows.items[i];
        has_ranks = has_ranks || field_count(row->run, "ranks") > 1;
        for (column which = 0; which < COLUMN_COUNT; which++) {
            short_text space;
            const size_t width = line_buffer_width(describe(row, which, &space));
            if (width > 0) {
                widths[which] = size_max(widths[which], strlen(columns[which].title));
                widths[which] = size_max(widths[which], is_live ? columns[which].live_width : 0);
                widths[which] = size_max(widths[which], size_min(width, MAX_RUN_WIDTH));
            }
        }
    }
    widths[USER] = report->source->all ? widths[USER] : 0;
    widths[RANK] = has_ranks ? widths[RANK] : 0;
    if (is_live) {
        widths[NOW] = line_width >= 80 ? LIVE_NOW_WIDTH : PERCENT_WIDTH;
    }
}

static size_t room_for_paths(const size_t *widths, size_t line_width)
{
    size_t taken = 0;
    for (column which = 0; which < COLUMN_COUNT; which++) {
        taken += which != RUN && widths[which] > 0 ? widths[which] + GAP : 0;
    }
    return line_width - size_min(taken, line_width);
}

static void fit(size_t *widths, size_t line_width)
{
    size_t wanted = WANTED_RUN_WIDTH;
    for (size_t i = 0; i < COUNT_OF(drop_order); i++) {
        wanted = drop_order[i] == USER ? MIN_RUN_WIDTH : wanted;
        if (room_for_paths(widths, line_width) < size_min(widths[RUN], wanted)) {
            widths[drop_order[i]] = 0;
        }
    }
    widths[RUN] = size_min(widths[RUN], room_for_paths(widths, line_width));
}

static void draw_progress(line_buffer *out, const cJSON *writing, size_t width)
{
    const uint64_t done_bytes = field_count(writing, "done_bytes");
    const uint64_t elapsed_ms = field_count(writing, "elapsed_ms");
    if (width < LIVE_NOW_WIDTH) {
        line_buffer_put(out, STYLE_GOOD, "%3u%%", percent_of(writing));
        return;
    }
    line_buffer_bar(out, STYLE_GOOD, BAR_WIDTH, done_bytes, field_count(writing, "total_bytes"));
    line_buffer_put(out, STYLE_PLAIN, " %3u%%", percent_of(writing));
    const short_text rate = text_size(done_bytes * 1000 / size_max(elapsed_ms, 1));
    if (elapsed_ms > 0 && strlen(rate.text) + strlen(" /s") <= line_buffer_room(out)) {
        line_buffer_put(out, STYLE_PLAIN, " %s/s", rate.text);
    }
}

static text_style style_of(const run_row *row, column which)
{
    if (which == STATE || row->state >= RUN_STOPPED ||
        (which == AGE && row->state == RUN_OVERDUE)) {
        return health_style(row->state);
    }
    return which == FAILED && field_count(row->run, "saves_failed") > 0 ? STYLE_WARNING
                                                                        : STYLE_PLAIN;
}

static void draw_row(line_buffer *out, const run_row *row, const size_t *widths, bool is_live)
{
    const cJSON *writing = field(row->run, "writing");
    const bool has_bar = is_live && cJSON_IsObject(writing) && !field_flag(writing, "awaits_ranks");
    for (column which = 0; which < COLUMN_COUNT; which++) {
        short_text space;
        if (widths[which] > 0 && which == NOW && has_bar) {
            draw_progress(out, writing, widths[which]);
        } else if (widths[which] > (which == NOW ? PERCENT_WIDTH : 0)) {
            line_buffer_cell(out, style_of(row, which), columns[which].alignment, widths[which],
                             describe(row, which, &space));
            line_buffer_skip(out, GAP);
        }
    }
    line_buffer_end_line(out);
}

void run_table_draw(line_buffer *out, const health_report *report, bool is_live)
{
    if (report->rows.count == 0) {
        return;
    }
    size_t widths[COLUMN_COUNT] = {0};
    measure(out->columns, report, is_live, widths);
    fit(widths, out->columns);
    for (column which = 0; which < COLUMN_COUNT; which++) {
        if (widths[which] > 0) {
            line_buffer_cell(out, STYLE_BOLD, columns[which].alignment, widths[which],
                             columns[which].title);
            line_buffer_skip(out, GAP);
        }
    }
    line_buffer_end_line(out);
    for (size_t i = 0; i < report->rows.count; i++) {
        draw_row(out, &report->rows.items[i], widths, is_live);
    }
}

void run_table_draw_errors(line_buffer *out, const health_report *report)
{
    for (size_t i = 0; i < report->rows.count; i++) {
        const run_row *row = &report->rows.items[i];
        const cJSON *error = field(row->run, "last_error");
        if (!cJSON_IsObject(error)) {
            continue;
        }
        const bool is_current = row->state == RUN_FAILED;
        line_buffer_put(out, is_current ? STYLE_BAD : STYLE_DIM,
                        is_current ? "error" : "earlier error");
        line_buffer_put(out, STYLE_PLAIN, " %s ago in ", field_duration(error, "age_ms").text);
        line_buffer_cell(out, STYLE_PLAIN, 'p',
                         size_min(line_buffer_width(row->path), out->columns / 4), row->path);
        line_buffer_put(out, STYLE_PLAIN, "%s: ", field_rank(row->run).text);
        line_buffer_wrap(out, field_text(error, "message"), is_current ? ERROR_LINES : 1);
        line_buffer_end_line(out);
    }
}

void run_table_draw_unanswered(line_buffer *out, const daemon_answer *daemon)
{
    static const struct {
        const char *name;
        text_style style;
        const char *cause; /* NULL for the error's message */
    } reasons[] = {
        [DAEMON_AWAITED] = {"asking", STYLE_DIM, "has not answered yet"},
        [DAEMON_IDLE] = {"idle", STYLE_DIM, "is a service that the first save starts"},
        [DAEMON_STALE] = {"stale", STYLE_WARNING, "was left by a daemon that was killed"},
        [DAEMON_ABSENT] = {"absent", STYLE_DIM, "has no daemon"},
        [DAEMON_HUNG] = {"HUNG", STYLE_BAD, NULL},
        [DAEMON_REFUSED] = {"REFUSED", STYLE_BAD, NULL},
        [DAEMON_BROKEN] = {"BROKEN", STYLE_BAD, NULL}};
    const daemon_state state = health_of_daemon(daemon);
    line_buffer_cell(out, reasons[state].style, 'l', sizeof "REFUSED", reasons[state].name);
    if (reasons[state].cause != NULL) {
        line_buffer_put(out, STYLE_PLAIN, "%s %s", daemon->place.socket.sun_path,
                        reasons[state].cause);
    } else {
        line_buffer_put(out, STYLE_PLAIN, "%s", daemon->error.message);
    }
    line_buffer_end_line(out);
}

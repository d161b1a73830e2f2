#include "client/cli/node/health.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/node/reply_fields.h"
#include "client/cli/ui/alloc.h"
#include "client/cli/ui/output.h"

static const struct {
    const char *name;
    const char *counted;
    text_style style;
} states[] = {[RUN_FAILED] = {"FAILED", "failed", STYLE_BAD},
              [RUN_DAMAGED] = {"DAMAGED", "damaged", STYLE_BAD},
              [RUN_OVERDUE] = {"OVERDUE", "overdue", STYLE_BAD},
              [RUN_DIED] = {"died", "whose trainer died", STYLE_WARNING},
              [RUN_UNSAVED] = {"unsaved", "yet to save", STYLE_PLAIN},
              [RUN_OK] = {"ok", "saving", STYLE_GOOD},
              [RUN_STOPPED] = {"stopped", "stopped", STYLE_DIM},
              [RUN_FINISHED] = {"finished", "finished", STYLE_DIM}};

const char *health_name(run_state state)
{
    return states[state].name;
}

text_style health_style(run_state state)
{
    return states[state].style;
}

static bool exists(const address *place)
{
    struct stat status;
    return stat(place->socket.sun_path, &status) == 0 && S_ISSOCK(status.st_mode);
}

/* A daemon that ends in order removes the socket that it made: for a service, the monitors'. */
static daemon_state state_without_listener(const address *place)
{
    address monitor;
    if (!exists(place)) {
        return DAEMON_ABSENT;
    }
    const bool was_killed =
        !place->is_service || (address_of_monitor(place, &monitor) && exists(&monitor));
    return was_killed ? DAEMON_STALE : DAEMON_IDLE;
}

daemon_state health_of_daemon(const daemon_answer *daemon)
{
    switch (daemon->error.code) {
    case CKPTD_OK:
        return daemon->reply != NULL ? DAEMON_ANSWERED : DAEMON_AWAITED;
    case CKPTD_ERR_NOT_FOUND:
        return state_without_listener(&daemon->place);
    case CKPTD_ERR_TIMEOUT:
        return DAEMON_HUNG;
    case CKPTD_ERR_DENIED:
        return DAEMON_REFUSED;
    default:
        return DAEMON_BROKEN;
    }
}

static run_state state_of(const cJSON *run, uint64_t max_age_ms)
{
    const char *ended = field_text(run, "ended");
    if (field_flag(run, "failing")) {
        return RUN_FAILED;
    }
    if (field_count(run, "damaged_checkpoints") > 0) {
        return RUN_DAMAGED;
    }
    if (max_age_ms != 0 && field_count(run, "unsaved_ms") > max_age_ms) {
        return RUN_OVERDUE;
    }
    if (strcmp(ended, "died") == 0) {
        return RUN_DIED;
    }
    if (cJSON_IsString(field(run, "ended"))) {
        return strcmp(ended, "closed") == 0 ? RUN_FINISHED : RUN_STOPPED;
    }
    return field_is_number(run, "last_durable_step") ? RUN_OK : RUN_UNSAVED;
}

static void add_rows(health_report *self, const daemon_answer *daemon, const char *list,
                     uint64_t max_age_ms)
{
    for (const cJSON *run = field_first(daemon->reply, list); run != NULL; run = run->next) {
        const run_row each = {.daemon = daemon,
                              .run = run,
                              .path = field_text(run, "path"),
                              .rank = field_count(run, "rank"),
                              .state = state_of(run, max_age_ms)};
        alloc_push(&self->rows, each);
    }
}

static int compare_runs(const run_row *a, const run_row *b)
{
    const int order = strcmp(a->path, b->path);
    return order != 0 ? order : COMPARE(a->daemon, b->daemon);
}

static int compare_rows(const void *left, const void *right)
{
    const run_row *a = left;
    const run_row *b = right;
    const int order = a->worst != b->worst ? COMPARE(a->worst, b->worst) : compare_runs(a, b);
    return order != 0 ? order : COMPARE(a->rank, b->rank);
}

/* Puts the rows in order, and counts runs by the worst state of their ranks. */
static size_t sort_rows(health_report *self, size_t *counts)
{
    run_row *items = self->rows.items;
    const size_t count = self->rows.count;
    size_t run_count = 0;
    if (count == 0) {
        return 0;
    }
    qsort(items, count, sizeof *items, compare_rows);
    for (size_t first = 0, end = 0; first < count; run_count++) {
        run_state worst = RUN_FINISHED;
        for (; end < count && compare_runs(&items[first], &items[end]) == 0; end++) {
            worst = items[end].state < worst ? items[end].state : worst;
        }
        counts[worst]++;
        while (first < end) {
            items[first++].worst = worst;
        }
    }
    qsort(items, count, sizeof *items, compare_rows);
    return run_count;
}

/* Whether it may have runs that cannot be judged. On a whole node, a socket with no daemon is only
 * what a job left behind; the one daemon that was asked for should be there. */
static bool is_unknown(const discovery *source, const daemon_answer *daemon)
{
    switch (health_of_daemon(daemon)) {
    case DAEMON_ANSWERED:
        return !cJSON_IsArray(field(daemon->reply, "runs")) ||
               !cJSON_IsArray(field(daemon->reply, "ended"));
    case DAEMON_IDLE:
        return false;
    case DAEMON_STALE:
    case DAEMON_ABSENT:
        return !source->all;
    default:
        return true;
    }
}

static void describe_unknown_daemon(health_report *self, const daemon_answer *daemon)
{
    const char *path = daemon->place.socket.sun_path;
    if (daemon->reply != NULL) {
        buffer_printf(&self->verdict,
                      "UNKNOWN: the daemon on %s sent no list of its runs; restart it", path);
    } else if (daemon->error.code == CKPTD_OK) {
        buffer_printf(&self->verdict, "UNKNOWN: waiting for the daemon on %s", path);
    } else if (health_of_daemon(daemon) == DAEMON_STALE) {
        buffer_printf(&self->verdict,
                      "UNKNOWN: the daemon on %s was killed, and may have lost saves", path);
    } else {
        buffer_printf(&self->verdict, "UNKNOWN: %s", daemon->error.message);
    }
}

static void describe_worst_run(health_report *self, uint64_t max_age_ms)
{
    assert(self->rows.count > 0);
    const run_row *worst = self->rows.items;
    while (worst->state != worst->worst) {
        worst++;
    }
    const cJSON *run = worst->run;
    buffer_printf(&self->verdict, "%s: %s%s", health_name(worst->state), worst->path,
                  field_rank(run).text);
    if (self->source->all) {
        buffer_printf(&self->verdict, " of %s", worst->daemon->user.text);
    }
    if (worst->state == RUN_FAILED) {
        buffer_printf(&self->verdict, ": %s", field_text(field(run, "last_error"), "message"));
        return;
    }
    if (worst->state == RUN_DAMAGED) {
        const uint64_t count = field_count(run, "damaged_checkpoints");
        buffer_printf(&self->verdict,
                      ": damage was found in %" PRIu64
                      " checkpoint%s; see `ckptctl verify --repair`",
                      count, output_plural(count));
        return;
    }
    buffer_printf(&self->verdict, ": no checkpoint for %s, and the limit is %s",
                  field_duration(run, "unsaved_ms").text, text_duration(max_age_ms).text);
    if (strcmp(field_text(run, "ended"), "died") == 0) {
        buffer_append_text(&self->verdict, "; its trainer died");
    }
}

static void describe_all_well(health_report *self, const size_t *counts, size_t run_count)
{
    buffer *line = &self->verdict;
    size_t running = 0;
    for (size_t i = 0; i < self->source->answers.count; i++) {
        running += self->source->answers.items[i].reply != NULL;
    }
    if (run_count == 0) {
        buffer_append_text(line, running == 0 ? "OK: no daemon is running" : "OK: no runs");
        return;
    }
    buffer_printf(line, "OK: %zu run%s", run_count, output_plural(run_count));
    const char *separator = " (";
    for (size_t state = 0; state < RUN_STATE_COUNT; state++) {
        if (counts[state] > 0) {
            buffer_printf(line, "%s%zu %s", separator, counts[state], states[state].counted);
            separator = ", ";
        }
    }
    buffer_append_text(line, ")");
    uint64_t longest_ms = 0;
    for (size_t i = 0; i < self->rows.count; i++) {
        longest_ms = size_max(longest_ms, field_count(self->rows.items[i].run, "unsaved_ms"));
    }
    if (longest_ms > 0) {
        buffer_printf(line, ", at most %s without a checkpoint", text_duration(longest_ms).text);
    }
}

static size_t count_bad(const size_t *counts)
{
    return counts[RUN_FAILED] + counts[RUN_DAMAGED] + counts[RUN_OVERDUE];
}

static text_style verdict_style(const size_t *counts, size_t problems)
{
    if (count_bad(counts) > 0) {
        return STYLE_BAD;
    }
    return problems + counts[RUN_DIED] > 0 ? STYLE_WARNING : STYLE_GOOD;
}

health_report health_evaluate(const discovery *source, uint64_t max_age_ms)
{
    health_report self = {.source = source};
    const daemon_answer *unknown = NULL;
    size_t problems = 0;
    for (size_t i = 0; i < source->answers.count; i++) {
        const daemon_answer *daemon = &source->answers.items[i];
        add_rows(&self, daemon, "runs", max_age_ms);
        add_rows(&self, daemon, "ended", max_age_ms);
        if (is_unknown(source, daemon)) {
            unknown = unknown != NULL ? unknown : daemon;
            problems++;
        }
    }
    size_t counts[RUN_STATE_COUNT] = {0};
    const size_t run_count = sort_rows(&self, counts);
    const size_t bad_runs = count_bad(counts);
    problems += bad_runs;
    if (bad_runs > 0) {
        describe_worst_run(&self, max_age_ms);
    } else if (unknown != NULL) {
        describe_unknown_daemon(&self, unknown);
    } else {
        describe_all_well(&self, counts, run_count);
        if (source->all && geteuid() != 0) {
            buffer_append_text(&self.verdict, ", as far as this user can see");
        }
    }
    if (problems > 1) {
        buffer_printf(&self.verdict, " (and %zu more problem%s)", problems - 1,
                      output_plural(problems - 1));
    }
    alloc_text(&self.verdict);
    self.is_safe = problems == 0;
    self.style = verdict_style(counts, problems);
    return self;
}

void health_free(health_report *self)
{
    free(self->rows.items);
    buffer_free(&self->verdict);
}

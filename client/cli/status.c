/* ckptctl status. The daemon may be of another release, so any field may be absent. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/grid.h"
#include "client/cli/output.h"
#include "proto/base/size.h"
#include "proto/base/text.h"

#define TIMEOUT_MS 10000

static const cJSON *field(const cJSON *object, const char *name)
{
    return cJSON_GetObjectItemCaseSensitive(object, name);
}

static const char *text_of(const cJSON *object, const char *name)
{
    const char *text = cJSON_GetStringValue(field(object, name));
    return text != NULL ? text : "?";
}

static uint64_t count_of(const cJSON *object, const char *name)
{
    const double value = cJSON_GetNumberValue(field(object, name));
    return value >= 0 && value < (double)COUNT_LIMIT ? (uint64_t)value : 0;
}

static short_text step_of(const cJSON *object, const char *name)
{
    short_text out = {"none"};
    if (cJSON_IsNumber(field(object, name))) {
        snprintf(out.text, sizeof out.text, "%" PRIu64, count_of(object, name));
    }
    return out;
}

static void add_held(grid *rows, const cJSON *status)
{
    const cJSON *held = field(status, "held");
    const cJSON *each = NULL;
    cJSON_ArrayForEach (each, held) {
        grid_add(rows, "%s", each == held->child ? "held" : "");
        grid_add(rows, "step %s of %s, %s, for %" PRIu64 " s more", step_of(each, "step").text,
                 text_of(each, "path"), text_size(count_of(each, "size_bytes")).text,
                 size_div_up(count_of(each, "expires_in_ms"), 1000));
    }
}

static void print_daemon(const cJSON *status)
{
    const cJSON *memory = field(status, "memory");
    const uint64_t uptime_s = count_of(status, "uptime_ms") / 1000;
    grid rows = {.alignment = "ll"};
    grid_add(&rows, "daemon");
    grid_add(&rows, "ckptd %s, pid %" PRIu64 ", %s%s", text_of(status, "version"),
             count_of(status, "pid"), text_of(status, "kind"),
             cJSON_IsTrue(field(status, "draining")) ? ", draining" : "");
    grid_add(&rows, "socket");
    grid_add(&rows, "%s", text_of(status, "socket"));
    grid_add(&rows, "uptime");
    grid_add(&rows, "%" PRIu64 ":%02" PRIu64 ":%02" PRIu64, uptime_s / 3600, uptime_s / 60 % 60,
             uptime_s % 60);
    grid_add(&rows, "workers");
    grid_add(&rows, "%" PRIu64, count_of(status, "workers"));
    grid_add(&rows, "connections");
    grid_add(&rows, "%" PRIu64, count_of(status, "connections"));
    grid_add(&rows, "memory");
    grid_add(&rows, "%s granted of %s", text_size(count_of(memory, "granted_bytes")).text,
             text_size(count_of(memory, "budget_bytes")).text);
    add_held(&rows, status);
    grid_add(&rows, "runs");
    grid_add(&rows, "%d", cJSON_GetArraySize(field(status, "runs")));
    grid_print(&rows);
}

static void add_activity(grid *rows, const cJSON *run)
{
    if (cJSON_IsNumber(field(run, "memory_only_step"))) {
        grid_add(rows, "in memory");
        grid_add(rows, "step %s, written if the trainer dies or closes",
                 step_of(run, "memory_only_step").text);
    }
    const cJSON *writing = field(run, "writing");
    if (cJSON_IsObject(writing)) {
        grid_add(rows, "writing");
        grid_add(rows, "step %s, %s of %s", step_of(writing, "step").text,
                 text_size(count_of(writing, "done_bytes")).text,
                 text_size(count_of(writing, "total_bytes")).text);
    }
    const cJSON *error = field(run, "last_error");
    if (cJSON_IsObject(error)) {
        grid_add(rows, "last error");
        grid_add(rows, "%s (%s)", text_of(error, "message"), text_of(error, "code"));
    }
}

static void print_run(const cJSON *run)
{
    grid rows = {.alignment = "ll"};
    grid_add(&rows, "%-11s", "run"); /* as wide as the daemon's labels */
    grid_add(&rows, "%s", text_of(run, "path"));
    grid_add(&rows, "trainer");
    grid_add(&rows, "pid %" PRIu64 ", rank %" PRIu64 ", epoch %" PRIu64 ", %s",
             count_of(run, "pid"), count_of(run, "rank"), count_of(run, "epoch"),
             cJSON_IsTrue(field(run, "connected")) ? "connected" : "gone");
    grid_add(&rows, "slots");
    grid_add(&rows, "%" PRIu64 " of %s; all were busy for %" PRIu64 " save%s",
             count_of(run, "slots"), text_size(count_of(run, "slot_bytes")).text,
             count_of(run, "busy_waits"), output_plural(count_of(run, "busy_waits")));
    grid_add(&rows, "saves");
    grid_add(&rows, "%" PRIu64 " durable, %" PRIu64 " queued, %" PRIu64 " failed",
             count_of(run, "saves_durable"), count_of(run, "queued"),
             count_of(run, "saves_failed"));
    grid_add(&rows, "last step");
    grid_add(&rows, "%s staged, %s durable", step_of(run, "last_staged_step").text,
             step_of(run, "last_durable_step").text);
    add_activity(&rows, run);
    putchar('\n');
    grid_print(&rows);
}

static exit_status run_status(const arguments *given)
{
    char *reply = NULL;
    ckptd_error error;
    if (ckptd_query(given->socket_path, "{\"op\":\"status\"}", TIMEOUT_MS, &reply, &error) !=
        CKPTD_OK) {
        return output_failure(given, &error);
    }
    cJSON *status = cJSON_Parse(reply);
    free(reply);
    if (status == NULL) {
        error_format(&error, CKPTD_ERR_PROTOCOL, "the daemon's reply is not JSON");
        return output_failure(given, &error);
    }
    if (given->json) {
        output_json(status);
        return EXIT_FINE;
    }
    print_daemon(status);
    const cJSON *runs = field(status, "runs");
    const cJSON *run = NULL;
    cJSON_ArrayForEach (run, runs) {
        print_run(run);
    }
    cJSON_Delete(status);
    return EXIT_FINE;
}

const command command_status = {
    .name = "status",
    .summary = "Show the daemon and the runs that it serves",
    .details = "It never starts a daemon. The exit status is 1 if none answers in ten seconds.\n"
               "\nExamples:\n"
               "  ckptctl status\n"
               "  ckptctl status --json | jq '.runs[].last_durable_step'\n",
    .takes = TAKES_SOCKET | TAKES_JSON,
    .run = run_status,
};

/* ckptctl watch. */
#include <string.h>
#include <time.h>

#include "client/cli/commands/commands.h"
#include "client/cli/node/discovery.h"
#include "client/cli/node/reply_fields.h"
#include "client/cli/ui/line_buffer.h"
#include "client/cli/ui/output.h"

static bool is_event(const cJSON *event, const char *name)
{
    return strcmp(field_text(event, "event"), name) == 0;
}

static void draw_time(line_buffer *out, const cJSON *event)
{
    const time_t seconds = (time_t)(field_count(event, "time_ms") / 1000);
    short_text clock = {""};
    struct tm parts;
    if (localtime_r(&seconds, &parts) != NULL) {
        strftime(clock.text, sizeof clock.text, "%Y-%m-%d %H:%M:%S", &parts);
    }
    line_buffer_put(out, STYLE_DIM, "%s  ", clock.text);
}

static void draw_details(line_buffer *out, const cJSON *event)
{
    const bool is_of_file = cJSON_IsString(field(event, "file"));
    if (is_of_file) {
        line_buffer_put(out, STYLE_PLAIN, "  %s", field_text(event, "file"));
    }
    if (field_is_number(event, "step") && !(is_of_file && field_count(event, "step") == 0)) {
        line_buffer_put(out, STYLE_PLAIN, "  step %s", field_digits(event, "step").text);
    }
    if (is_event(event, "opened")) {
        line_buffer_put(out, STYLE_PLAIN, "  by pid %s", field_digits(event, "pid").text);
    } else if (is_event(event, "durable")) {
        const uint64_t nan_tensors = field_count(event, "nan_tensors");
        line_buffer_put(
            out, STYLE_PLAIN, ", %s in %s, %s stored", field_size(event, "raw_bytes").text,
            field_duration(event, "duration_ms").text, field_size(event, "stored_bytes").text);
        if (nan_tensors > 0) {
            line_buffer_put(out, STYLE_WARNING, ", NaN in %" PRIu64 " tensor%s", nan_tensors,
                            output_plural(nan_tensors));
        }
    } else if (is_event(event, "failed")) {
        const cJSON *error = field(event, "error");
        line_buffer_put(out, STYLE_PLAIN, ": %s (%s)", field_text(error, "message"),
                        field_text(error, "code"));
    } else if (is_event(event, "damage")) {
        const uint64_t count = field_count(event, "damaged_checkpoints");
        line_buffer_put(out, count > 0 ? STYLE_BAD : STYLE_GOOD, "  in %" PRIu64 " checkpoint%s",
                        count, output_plural(count));
    } else if (field_flag(event, "memory_only")) {
        line_buffer_put(out, STYLE_PLAIN, ", in memory only");
    }
    static const char *const texts[] = {"label", "message", "how"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        if (cJSON_IsString(field(event, texts[i]))) {
            line_buffer_put(out, STYLE_PLAIN, "  %s", field_text(event, texts[i]));
        }
    }
}

static text_style style_of(const cJSON *event)
{
    if (is_event(event, "warning") || strcmp(field_text(event, "how"), "died") == 0) {
        return STYLE_WARNING;
    }
    if (is_event(event, "failed")) {
        return STYLE_BAD;
    }
    return is_event(event, "durable") ? STYLE_GOOD : STYLE_PLAIN;
}

static void print_event(const cJSON *event)
{
    line_buffer out = {.columns = LINE_BUFFER_UNBOUNDED};
    draw_time(&out, event);
    line_buffer_cell(&out, style_of(event), 'l', sizeof "superseded", field_text(event, "event"));
    if (cJSON_IsString(field(event, "path"))) {
        line_buffer_put(&out, STYLE_PLAIN, "%s%s", field_text(event, "path"),
                        field_rank(event).text);
    }
    draw_details(&out, event);
    line_buffer_end_line(&out);
    line_buffer_print(&out);
}

static ckptd_code follow(client *connection, const arguments *args, ckptd_error *error)
{
    for (bool has_stopped = false; !has_stopped && fflush(stdout) == 0 && !ferror(stdout);) {
        cJSON *event = NULL;
        const ckptd_code code = client_read_line(connection, CLIENT_NO_LIMIT, &event, error);
        if (event == NULL && connection->input.ended) {
            return error_set(error, CKPTD_ERR_DAEMON,
                             "the events from %s broke off: the daemon was killed, or it dropped "
                             "this reader for being slow",
                             connection->place.socket.sun_path);
        }
        TRY(code);
        has_stopped = is_event(event, "stopped");
        if (args->json) {
            output_json(event);
            continue;
        }
        if (!is_event(event, "progress")) {
            print_event(event);
        }
        cJSON_Delete(event);
    }
    return CKPTD_OK;
}

static exit_status run_watch(const arguments *args)
{
    address place;
    ckptd_error error;
    if (address_resolve(args->socket_path, &place, &error) != CKPTD_OK) {
        return output_failure(args->json, &error);
    }
    client connection;
    cJSON *reply = NULL;
    ckptd_code code = client_open(&connection, &place, &error);
    if (code == CKPTD_OK) {
        client_send(&connection, &(request_message){.op = REQUEST_WATCH});
        code = client_read_reply(&connection, CLIENT_DEFAULT_TIMEOUT_MS, &reply, &error);
    }
    if (code == CKPTD_OK) {
        cJSON_Delete(reply);
        output_diagnostic("watching the daemon on %s", place.socket.sun_path);
        code = follow(&connection, args, &error);
    }
    client_close(&connection);
    return code == CKPTD_OK ? EXIT_OK : discovery_failure(args, &error);
}

const command command_watch = {
    .name = "watch",
    .summary = "Print the daemon's events as they happen",
    .details =
        "It neither starts a daemon nor keeps one alive. The exit status is 0 when the daemon\n"
        "stops, and 1 if the events break off. With --json each event is a line of its own, and\n"
        "progress is included.\n"
        "\nExamples:\n"
        "  ckptctl watch\n"
        "  ckptctl watch --json | jq --unbuffered 'select(.event == \"failed\")'\n",
    .takes = TAKES_SOCKET | TAKES_JSON,
    .run = run_watch,
};

/* ckptctl status. */
#include "client/cli/commands/commands.h"
#include "client/cli/commands/run_damage.h"
#include "client/cli/node/reply_fields.h"
#include "client/cli/node/run_table.h"
#include "client/cli/ui/output.h"

enum { LABEL_WIDTH = 8 };

static void draw_label(line_buffer *out, const char *label)
{
    line_buffer_cell(out, STYLE_BOLD, 'l', LABEL_WIDTH, label);
}

static void draw_daemon(line_buffer *out, const daemon_answer *daemon)
{
    const cJSON *status = daemon->reply;
    const cJSON *memory = field(status, "memory");
    draw_label(out, "daemon");
    line_buffer_put(out, STYLE_PLAIN, "ckptd %s, pid %s, %s, user %s, up %s",
                    field_text(status, "version"), field_digits(status, "pid").text,
                    field_text(status, "kind"), daemon->user.text,
                    field_duration(status, "uptime_ms").text);
    line_buffer_put(out, STYLE_WARNING, "%s", field_flag(status, "draining") ? ", draining" : "");
    line_buffer_end_line(out);
    draw_label(out, "socket");
    line_buffer_put(out, STYLE_PLAIN, "%s", daemon->place.socket.sun_path);
    line_buffer_end_line(out);
    draw_label(out, "memory");
    line_buffer_put(out, STYLE_PLAIN, "%s granted of %s", field_size(memory, "granted_bytes").text,
                    field_size(memory, "budget_bytes").text);
    line_buffer_end_line(out);
    for (const cJSON *held = field_first(status, "held"); held != NULL; held = held->next) {
        draw_label(out, "held");
        line_buffer_put(out, STYLE_PLAIN, "step %s of %s, %s, for %s more",
                        field_digits(held, "step").text, field_text(held, "path"),
                        field_size(held, "size_bytes").text,
                        field_duration(held, "expires_in_ms").text);
        line_buffer_end_line(out);
    }
}

static void draw_verdict(line_buffer *out, const health_report *report)
{
    line_buffer_put(out, report->style, "%s", report->verdict.data);
    line_buffer_end_line(out);
}

/* Only the table is fitted to a terminal: paths and errors elsewhere are given in full. */
static void draw_all(line_buffer *out, const health_report *report)
{
    draw_verdict(out, report);
    if (report->rows.count > 0) {
        line_buffer_end_line(out);
        if (terminal_is_live(stdout)) {
            out->columns = terminal_columns(stdout);
        }
        run_table_draw(out, report, false);
        out->columns = LINE_BUFFER_UNBOUNDED;
        run_table_draw_errors(out, report);
    }
    const discovery *source = report->source;
    for (size_t i = 0; i < source->answers.count; i++) {
        const daemon_answer *daemon = &source->answers.items[i];
        if (i == 0 || daemon->reply != NULL || daemon[-1].reply != NULL) {
            line_buffer_end_line(out);
        }
        if (daemon->reply != NULL) {
            draw_daemon(out, daemon);
        } else {
            run_table_draw_unanswered(out, daemon);
        }
    }
}

static void add_daemon(cJSON *list, const daemon_answer *daemon)
{
    static const char *const names[] = {
        [DAEMON_ANSWERED] = "running", [DAEMON_AWAITED] = "hung",  [DAEMON_IDLE] = "idle",
        [DAEMON_STALE] = "stale",      [DAEMON_ABSENT] = "absent", [DAEMON_HUNG] = "hung",
        [DAEMON_REFUSED] = "refused",  [DAEMON_BROKEN] = "broken"};
    cJSON *item = cJSON_CreateObject();
    cJSON_AddItemToArray(list, item);
    cJSON_AddStringToObject(item, "socket", daemon->place.socket.sun_path);
    cJSON_AddStringToObject(item, "state", names[health_of_daemon(daemon)]);
    if (daemon->user.text[0] != '\0') {
        cJSON_AddStringToObject(item, "user", daemon->user.text);
    }
    if (daemon->reply != NULL) {
        cJSON_AddItemReferenceToObject(item, "status", daemon->reply);
    } else {
        output_add_error(item, daemon->error.code, daemon->error.message);
    }
}

static void print_json(const health_report *report)
{
    cJSON *root = cJSON_CreateObject();
    cJSON_AddBoolToObject(root, "ok", report->is_safe);
    cJSON_AddStringToObject(root, "verdict", report->verdict.data);
    cJSON *list = cJSON_AddArrayToObject(root, "daemons");
    for (size_t i = 0; i < report->source->answers.count; i++) {
        add_daemon(list, &report->source->answers.items[i]);
    }
    output_json(root);
}

static exit_status print_status(const discovery *source, const arguments *args)
{
    if (!args->all && !args->check) {
        const daemon_answer *only = &source->answers.items[0];
        if (only->reply == NULL) {
            return discovery_failure(args, &only->error);
        }
        if (args->json) {
            output_json(cJSON_Duplicate(only->reply, true));
            return EXIT_OK;
        }
    }
    health_report report = health_evaluate(source, args->max_age_ms);
    line_buffer out = {.columns = LINE_BUFFER_UNBOUNDED};
    if (args->json) {
        print_json(&report);
    } else if (args->check) {
        draw_verdict(&out, &report);
    } else {
        draw_all(&out, &report);
    }
    line_buffer_print(&out);
    const bool has_failed = args->check && !report.is_safe;
    health_free(&report);
    return has_failed ? EXIT_FAILED : EXIT_OK;
}

static exit_status run_status(const arguments *args)
{
    discovery source;
    exit_status status = discovery_open(&source, args, (request_message){.op = REQUEST_STATUS});
    if (status == EXIT_OK) {
        discovery_complete(&source);
        run_damage_update(&source);
        status = print_status(&source, args);
        discovery_close(&source);
    }
    return status;
}

const command command_status = {
    .name = "status",
    .summary = "Show whether every run's checkpoints are safe",
    .details =
        "It never starts a daemon. The exit status is 1 if the daemon does not answer within\n"
        "--timeout (default: 5s); with --all, such a daemon is listed beside the others.\n"
        "\n--check prints only the verdict, and exits with 1 if a run's latest save failed, a run\n"
        "is overdue or has a damaged checkpoint, or a daemon is hung or refuses. A finished run\n"
        "is never overdue, and one whose trainer died goes on ageing. No daemon is a failure,\n"
        "unless it is a service that has not been needed, or --all is given.\n"
        "\nExamples:\n"
        "  ckptctl status\n"
        "  ckptctl status --all --check --max-age 30m\n"
        "  ckptctl status --json | jq '.runs[].last_durable_step'\n",
    .takes = TAKES_SOCKET | TAKES_ALL | TAKES_CHECKING | TAKES_AGE | TAKES_TIMEOUT | TAKES_JSON,
    .run = run_status,
};

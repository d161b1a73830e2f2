/* ckptctl status. */
#include "client/cli/node/reply_fields.h"
#include "client/cli/node/run_table.h"
#include "client/cli/top/view.h"
#include "client/cli/ui/output.h"

enum { LABEL_WIDTH = 8 };

static void draw_label(canvas *page, const char *label)
{
    line_buffer_cell(page, TINT_BOLD, 'l', LABEL_WIDTH, label);
}

static void draw_daemon(canvas *page, const answer *daemon)
{
    const cJSON *status = daemon->reply;
    const cJSON *memory = field(status, "memory");
    draw_label(page, "daemon");
    line_buffer_put(page, TINT_PLAIN, "ckptd %s, pid %s, %s, user %s, up %s",
                    field_text(status, "version"), field_digits(status, "pid").text,
                    field_text(status, "kind"), daemon->user.text,
                    field_duration(status, "uptime_ms").text);
    line_buffer_put(page, TINT_WARNING, "%s", field_flag(status, "draining") ? ", draining" : "");
    line_buffer_end_line(page);
    draw_label(page, "socket");
    line_buffer_put(page, TINT_PLAIN, "%s", daemon->place.socket.sun_path);
    line_buffer_end_line(page);
    draw_label(page, "memory");
    line_buffer_put(page, TINT_PLAIN, "%s granted of %s", field_size(memory, "granted_bytes").text,
                    field_size(memory, "budget_bytes").text);
    line_buffer_end_line(page);
    for (const cJSON *held = field_first(status, "held"); held != NULL; held = held->next) {
        draw_label(page, "held");
        line_buffer_put(page, TINT_PLAIN, "step %s of %s, %s, for %s more",
                        field_digits(held, "step").text, field_text(held, "path"),
                        field_size(held, "size_bytes").text,
                        field_duration(held, "expires_in_ms").text);
        line_buffer_end_line(page);
    }
}

static void draw_verdict(canvas *page, const health *judged)
{
    line_buffer_put(page, judged->colour, "%s", judged->verdict.data);
    line_buffer_end_line(page);
}

/* Only the table is fitted to a terminal: paths and errors elsewhere are given in full. */
static void draw_all(canvas *page, const health *judged)
{
    draw_verdict(page, judged);
    if (judged->members.count > 0) {
        line_buffer_end_line(page);
        if (terminal_is_live(stdout)) {
            page->columns = terminal_columns(stdout);
        }
        run_table_draw(page, judged, false);
        page->columns = LINE_BUFFER_UNBOUNDED;
        run_table_draw_errors(page, judged);
    }
    const survey *source = judged->source;
    for (size_t i = 0; i < source->answers.count; i++) {
        const answer *daemon = &source->answers.items[i];
        if (i == 0 || daemon->reply != NULL || daemon[-1].reply != NULL) {
            line_buffer_end_line(page);
        }
        if (daemon->reply != NULL) {
            draw_daemon(page, daemon);
        } else {
            view_draw_silence(page, daemon);
        }
    }
}

static void add_daemon(cJSON *list, const answer *daemon)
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

static void print_json(const health *judged)
{
    cJSON *root = cJSON_CreateObject();
    cJSON_AddBoolToObject(root, "ok", judged->is_safe);
    cJSON_AddStringToObject(root, "verdict", judged->verdict.data);
    cJSON *list = cJSON_AddArrayToObject(root, "daemons");
    for (size_t i = 0; i < judged->source->answers.count; i++) {
        add_daemon(list, &judged->source->answers.items[i]);
    }
    output_json(root);
}

static exit_status report(const survey *source, const arguments *given)
{
    if (!given->all && !given->check) {
        const answer *only = &source->answers.items[0];
        if (only->reply == NULL) {
            return discovery_failure(given, &only->error);
        }
        if (given->json) {
            output_json(cJSON_Duplicate(only->reply, true));
            return EXIT_FINE;
        }
    }
    health judged = health_judge(source, given->max_age_ms);
    canvas page = {.columns = LINE_BUFFER_UNBOUNDED};
    if (given->json) {
        print_json(&judged);
    } else if (given->check) {
        draw_verdict(&page, &judged);
    } else {
        draw_all(&page, &judged);
    }
    line_buffer_print(&page);
    const bool has_failed = given->check && !judged.is_safe;
    health_free(&judged);
    return has_failed ? EXIT_FAILED : EXIT_FINE;
}

static exit_status run_status(const arguments *given)
{
    survey source;
    exit_status status = discovery_open(&source, given, "{\"op\":\"status\"}\n");
    if (status == EXIT_FINE) {
        discovery_complete(&source);
        status = report(&source, given);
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
        "is overdue, or a daemon is hung or refuses. A finished run is never overdue, and one\n"
        "whose trainer died goes on ageing. No daemon is a failure, unless it is a service\n"
        "that has not been needed, or --all is given.\n"
        "\nExamples:\n"
        "  ckptctl status\n"
        "  ckptctl status --all --check --max-age 30m\n"
        "  ckptctl status --json | jq '.runs[].last_durable_step'\n",
    .takes = TAKES_SOCKET | TAKES_ALL | TAKES_CHECKING | TAKES_AGE | TAKES_TIMEOUT | TAKES_JSON,
    .run = run_status,
};

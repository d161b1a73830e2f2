/* ckptctl metrics. */
#include "client/cli/node/health.h"
#include "client/cli/node/prometheus_merge.h"
#include "client/cli/node/reply_fields.h"
#include "client/cli/ui/output.h"

#define UP_HEADING                                                       \
    "# HELP ckptd_up Whether the daemon on a socket gave its metrics.\n" \
    "# TYPE ckptd_up gauge\n"

static bool add_daemon(exposition *merged, const answer *daemon)
{
    if (daemon->reply == NULL) {
        output_complain(daemon->error.message);
        return false;
    }
    ckptd_error error;
    if (prometheus_merge_add(merged, field_text(daemon->reply, "text"), &error) != CKPTD_OK) {
        output_complain_of("the reply on %s: %s", daemon->place.socket.sun_path, error.message);
        return false;
    }
    return true;
}

static exit_status print_metrics(const survey *source)
{
    exposition merged = {0};
    buffer up = {0};
    buffer_append_text(&up, UP_HEADING);
    exit_status status = EXIT_FINE;
    for (size_t i = 0; i < source->answers.count; i++) {
        const answer *daemon = &source->answers.items[i];
        const daemon_state state = health_of_daemon(daemon);
        if (source->all && (state == DAEMON_IDLE || state == DAEMON_ABSENT)) {
            continue;
        }
        const bool is_up = add_daemon(&merged, daemon);
        status = is_up || (source->all && state == DAEMON_STALE) ? status : EXIT_FAILED;
        buffer_append_text(&up, "ckptd_up{socket=\"");
        prometheus_merge_quote(&up, daemon->place.socket.sun_path);
        buffer_printf(&up, "\"} %d\n", is_up);
    }
    ckptd_error error;
    if (source->all && prometheus_merge_add(&merged, output_allocated(up.failed ? NULL : up.data),
                                            &error) != CKPTD_OK) {
        output_complain(error.message);
        status = EXIT_FAILED;
    }
    buffer_free(&up);
    prometheus_merge_print(&merged);
    return status;
}

static exit_status run_metrics(const arguments *given)
{
    survey source;
    exit_status status = discovery_open(&source, given, "{\"op\":\"metrics\"}\n");
    if (status == EXIT_FINE) {
        discovery_complete(&source);
        status = print_metrics(&source);
        discovery_close(&source);
    }
    return status;
}

const command command_metrics = {
    .name = "metrics",
    .summary = "Print the daemon's metrics for Prometheus",
    .details =
        "It never starts a daemon. With --all the node's daemons make one text, and ckptd_up is 0\n"
        "for each socket that gave none. The exit status is 1 if a daemon refuses, or takes "
        "longer\n"
        "than --timeout (default: 5s); the others are still printed.\n"
        "\nExamples:\n"
        "  ckptctl metrics\n"
        "  ckptctl metrics --all > ckptd.tmp; mv ckptd.tmp ckptd.prom\n",
    .takes = TAKES_SOCKET | TAKES_ALL | TAKES_TIMEOUT,
    .run = run_metrics,
};

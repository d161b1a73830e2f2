/* ckptctl metrics. */
#include <stdlib.h>

#include "client/cli/commands/commands.h"
#include "client/cli/node/health.h"
#include "client/cli/node/metrics_merge.h"
#include "client/cli/node/reply_fields.h"
#include "client/cli/ui/alloc.h"
#include "client/cli/ui/output.h"

static bool add_daemon(metrics_merge *merged, const daemon_answer *daemon)
{
    if (daemon->reply == NULL) {
        output_diagnostic("%s", daemon->error.message);
        return false;
    }
    ckptd_error error;
    if (metrics_merge_add(merged, field_text(daemon->reply, "text"), &error) != CKPTD_OK) {
        output_diagnostic("the reply on %s: %s", daemon->place.socket.sun_path, error.message);
        return false;
    }
    return true;
}

static exit_status print_metrics(const discovery *source)
{
    metrics_merge merged;
    metrics_merge_init(&merged);
    ARRAY(socket_health) sockets = {0};
    exit_status status = EXIT_OK;
    for (size_t i = 0; i < source->answers.count; i++) {
        const daemon_answer *daemon = &source->answers.items[i];
        const daemon_state state = health_of_daemon(daemon);
        if (source->all && (state == DAEMON_IDLE || state == DAEMON_ABSENT)) {
            continue;
        }
        const bool is_up = add_daemon(&merged, daemon);
        if (!is_up && !(source->all && state == DAEMON_STALE)) {
            status = EXIT_FAILED;
        }
        const socket_health each = {daemon->place.socket.sun_path, is_up};
        alloc_push(&sockets, each);
    }
    if (source->all) {
        metrics_merge_add_up(&merged, sockets.items, sockets.count);
    }
    free(sockets.items);
    metrics_merge_print(&merged, stdout);
    metrics_merge_free(&merged);
    return status;
}

static exit_status run_metrics(const arguments *args)
{
    discovery source;
    exit_status status = discovery_open(&source, args, (request_message){.op = REQUEST_METRICS});
    if (status == EXIT_OK) {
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

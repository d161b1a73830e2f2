#include "client/cli/top/top.h"

#include <stdlib.h>

#include "client/cli/top/tty.h"
#include "client/cli/top/view.h"
#include "client/cli/ui/output.h"
#include "common/util/clock.h"
#include "common/util/size.h"

enum {
    DEFAULT_INTERVAL_MS = 1000,
    MIN_INTERVAL_MS = 50,
    DEFAULT_TIMEOUT_MS = 2000,
    PROMPT_ANSWER_MS = 50, /* a frame waits this long for its answers, */
    LATE_ANSWER_MS = 250,  /* and then looks for the rest this often */
    PRINTED_COLUMNS = 200
};

static void draw(view_state *view, const discovery *source, const arguments *args, line_buffer *out,
                 size_t rows)
{
    health_report report = health_evaluate(source, args->max_age_ms);
    view_measure(view, source);
    view_draw(view, &report, out, rows);
    health_free(&report);
}

/* Returns false if the key ends the program. */
static bool handle_key(view_state *view, int key, size_t rows)
{
    const size_t lines = key == KEY_PAGE_UP || key == KEY_PAGE_DOWN ? size_div_up(rows, 2) : 1;
    if (key == KEY_UP || key == KEY_PAGE_UP || key == 'k') {
        view->scrolled -= size_min(view->scrolled, lines);
    } else if (key == KEY_DOWN || key == KEY_PAGE_DOWN || key == 'j') {
        view->scrolled += lines;
    }
    return key != 'q' && key != 'Q' && key != KEY_HANGUP;
}

static void show_live(view_state *view, discovery *source, const arguments *args)
{
    const uint64_t interval_ms =
        size_max(args->interval_ms != 0 ? args->interval_ms : DEFAULT_INTERVAL_MS, MIN_INTERVAL_MS);
    tty_enter();
    uint64_t due_ms = 0;
    for (bool going = true; going && !ferror(stdout);) {
        const bool is_due = clock_ms() >= due_ms;
        if (is_due) {
            due_ms = clock_ms() + interval_ms;
            discovery_ask(source);
        }
        const bool has_all = discovery_collect(source, is_due ? PROMPT_ANSWER_MS : 0);
        size_t columns = 0;
        size_t rows = 0;
        tty_size(&columns, &rows);
        line_buffer out = {.columns = columns};
        draw(view, source, args, &out, rows);
        tty_show(line_buffer_text(&out), rows);
        buffer_free(&out.text);
        const uint64_t left_ms = due_ms - size_min(due_ms, clock_ms());
        const uint64_t most_ms = has_all ? DEFAULT_INTERVAL_MS : LATE_ANSWER_MS;
        going = handle_key(view, tty_wait((int)size_min(left_ms, most_ms)), rows);
    }
    tty_leave();
}

static exit_status print_once(view_state *view, discovery *source, const arguments *args)
{
    discovery_complete(source);
    if (!source->all && source->answers.items[0].reply == NULL) {
        return discovery_failure(args, &source->answers.items[0].error);
    }
    line_buffer out = {.columns = PRINTED_COLUMNS};
    draw(view, source, args, &out, LINE_BUFFER_UNBOUNDED);
    line_buffer_print(&out);
    return EXIT_OK;
}

static exit_status run_top(const arguments *args)
{
    discovery source;
    exit_status status = discovery_open(
        &source, args, (request_message){.op = REQUEST_STATUS, .status.history = true});
    if (status != EXIT_OK) {
        return status;
    }
    source.timeout_ms = args->timeout_ms != 0 ? args->timeout_ms : DEFAULT_TIMEOUT_MS;
    view_state view = {0};
    if (terminal_is_live(stdout)) {
        show_live(&view, &source, args);
    } else {
        status = print_once(&view, &source, args);
    }
    free(view.daemons.items);
    discovery_close(&source);
    return status;
}

const command command_top = {
    .name = "top",
    .summary = "Show runs, progress and recent saves as they change",
    .details =
        "The key q quits, and the arrows scroll. It never starts a daemon, and shows one as it\n"
        "comes and goes. One that takes longer than --timeout (default: 2s) is shown as hung.\n"
        "If the output is not a terminal, it prints one frame.\n"
        "\nExamples:\n"
        "  ckptctl top\n"
        "  ckptctl top --all --max-age 30m --interval 250ms\n",
    .takes = TAKES_SOCKET | TAKES_ALL | TAKES_AGE | TAKES_INTERVAL | TAKES_TIMEOUT,
    .run = run_top,
};

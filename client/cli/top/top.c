/* ckptctl top. */
#include <stdlib.h>

#include "client/cli/top/tty.h"
#include "client/cli/top/view.h"
#include "client/cli/ui/output.h"
#include "common/util/clock.h"
#include "common/util/size.h"

enum {
    USUAL_INTERVAL_MS = 1000,
    LEAST_INTERVAL_MS = 50,
    USUAL_TIMEOUT_MS = 2000,
    PROMPT_ANSWER_MS = 50, /* a frame waits this long for its answers, */
    LATE_ANSWER_MS = 250,  /* and then looks for the rest this often */
    PRINTED_COLUMNS = 200
};

static void draw(board *view, const survey *source, const arguments *given, canvas *page,
                 size_t rows)
{
    health judged = health_judge(source, given->max_age_ms);
    view_measure(view, source);
    view_draw(view, &judged, page, rows);
    health_free(&judged);
}

/* Returns false if the key ends the program. */
static bool obey(board *view, int key, size_t rows)
{
    const size_t lines = key == KEY_PAGE_UP || key == KEY_PAGE_DOWN ? size_div_up(rows, 2) : 1;
    if (key == KEY_UP || key == KEY_PAGE_UP || key == 'k') {
        view->scrolled -= size_min(view->scrolled, lines);
    } else if (key == KEY_DOWN || key == KEY_PAGE_DOWN || key == 'j') {
        view->scrolled += lines;
    }
    return key != 'q' && key != 'Q' && key != KEY_HANGUP;
}

static void show_live(board *view, survey *source, const arguments *given)
{
    const uint64_t interval_ms = size_max(
        given->interval_ms != 0 ? given->interval_ms : USUAL_INTERVAL_MS, LEAST_INTERVAL_MS);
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
        canvas page = {.columns = columns};
        draw(view, source, given, &page, rows);
        tty_show(line_buffer_text(&page), rows);
        buffer_free(&page.text);
        const uint64_t left_ms = due_ms - size_min(due_ms, clock_ms());
        const uint64_t most_ms = has_all ? USUAL_INTERVAL_MS : LATE_ANSWER_MS;
        going = obey(view, tty_wait((int)size_min(left_ms, most_ms)), rows);
    }
    tty_leave();
}

static exit_status print_once(board *view, survey *source, const arguments *given)
{
    discovery_complete(source);
    if (!source->all && source->answers.items[0].reply == NULL) {
        return discovery_failure(given, &source->answers.items[0].error);
    }
    canvas page = {.columns = PRINTED_COLUMNS};
    draw(view, source, given, &page, LINE_BUFFER_UNBOUNDED);
    line_buffer_print(&page);
    return EXIT_FINE;
}

static exit_status run_top(const arguments *given)
{
    survey source;
    exit_status status = discovery_open(&source, given, "{\"op\":\"status\",\"history\":true}\n");
    if (status != EXIT_FINE) {
        return status;
    }
    source.timeout_ms = given->timeout_ms != 0 ? given->timeout_ms : USUAL_TIMEOUT_MS;
    board view = {0};
    if (terminal_is_live(stdout)) {
        show_live(&view, &source, given);
    } else {
        status = print_once(&view, &source, given);
    }
    free(view.meters.items);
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

#include "client/cli/ui/progress.h"

#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/cli/ui/terminal.h"
#include "client/cli/ui/width.h"
#include "common/util/buffer.h"
#include "common/util/clock.h"
#include "common/util/size.h"
#include "common/util/text.h"

enum {
    REDRAW_MS = 100,
    STEADY_MS = 500, /* before this, a rate says little */
    FIGURE_COLUMNS = 49,
    MIN_BAR_COLUMNS = 8,
    MAX_BAR_COLUMNS = 40
};

static struct {
    bool is_active;
    bool is_drawn;
    char title[128];
    uint64_t done_bytes;
    uint64_t total_bytes;
    uint64_t began_ms;
    uint64_t drawn_ms;
} task;

static bool is_in_background(void)
{
    const pid_t foreground = tcgetpgrp(STDERR_FILENO);
    return foreground > 0 && foreground != getpgrp();
}

static void add_figures(buffer *line, size_t columns)
{
    const uint64_t done_bytes = size_min(task.done_bytes, task.total_bytes);
    const double fraction = (double)done_bytes / (double)task.total_bytes;
    const size_t spare = columns - size_min(columns, line->size + FIGURE_COLUMNS + 1);
    buffer_printf(
        line, " %s %3d%% of %s",
        terminal_bar(fraction, size_min(size_max(spare, MIN_BAR_COLUMNS), MAX_BAR_COLUMNS)).text,
        (int)(fraction * 100), text_size(task.total_bytes).text);
    const uint64_t spent_ms = task.drawn_ms - task.began_ms;
    if (spare >= MIN_BAR_COLUMNS && spent_ms >= STEADY_MS && done_bytes > 0) {
        const double left_ms = (double)spent_ms * (1 - fraction) / fraction;
        buffer_printf(line, ", %s/s, %s left", text_size(done_bytes * 1000 / spent_ms).text,
                      text_duration((uint64_t)left_ms).text);
    }
}

static void draw(void)
{
    task.drawn_ms = clock_ms();
    if (is_in_background()) {
        task.is_drawn = false;
        return;
    }
    const size_t columns = terminal_columns(stderr) - 1;
    buffer line = {0};
    buffer_append_text(&line, task.title);
    if (task.total_bytes > 0) {
        add_figures(&line, columns);
    }
    char *fitted = width_fit(line.failed ? "" : line.data, columns);
    fprintf(stderr, "\r%s\033[K", fitted);
    task.is_drawn = true;
    free(fitted);
    buffer_free(&line);
}

void progress_begin(uint64_t total_bytes, const char *format, ...)
{
    task.is_active = terminal_is_live(stderr);
    if (task.is_active) {
        va_list values;
        va_start(values, format);
        vsnprintf(task.title, sizeof task.title, format, values);
        va_end(values);
        task.done_bytes = 0;
        task.total_bytes = total_bytes;
        task.began_ms = clock_ms();
        draw();
    }
}

bool progress_is_due(void)
{
    return task.is_active && clock_ms() - task.drawn_ms >= REDRAW_MS;
}

void progress_update(uint64_t done_bytes, uint64_t total_bytes)
{
    const bool has_ended = done_bytes >= total_bytes && done_bytes != task.done_bytes;
    task.done_bytes = done_bytes;
    task.total_bytes = total_bytes;
    if (progress_is_due() || (task.is_active && has_ended)) {
        draw();
    }
}

void progress_advance(uint64_t size_bytes)
{
    progress_update(task.done_bytes + size_bytes, task.total_bytes);
}

void progress_hook(void *user, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)user;
    progress_update(done_bytes, total_bytes);
}

void progress_hide(void)
{
    if (task.is_drawn && !is_in_background()) {
        fputs("\r\033[K", stderr);
    }
    task.is_drawn = false;
}

void progress_end(void)
{
    progress_hide();
    task.is_active = false;
}

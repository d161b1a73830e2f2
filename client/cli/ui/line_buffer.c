#include "client/cli/ui/line_buffer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/width.h"
#include "common/util/size.h"

static char *escape(const char *text)
{
    return terminal_shows_unicode() ? escape_text(text) : escape_ascii(text);
}

size_t line_buffer_width(const char *text)
{
    char *safe = escape(text);
    const size_t width = width_of(safe);
    free(safe);
    return width;
}

size_t line_buffer_room(const line_buffer *out)
{
    assert(out->used <= out->columns);
    return out->columns - out->used;
}

static void draw(line_buffer *out, text_style style, const char *safe, size_t room, bool keeps_end)
{
    char *fitted = keeps_end ? width_fit_tail(safe, room) : width_fit(safe, room);
    if (fitted[0] != '\0') {
        buffer_printf(&out->text, "%*s", (int)out->blanks, "");
        if (style == STYLE_PLAIN) {
            buffer_append_text(&out->text, fitted);
        } else {
            buffer_printf(&out->text, "%s%s%s", terminal_style(stdout, style), fitted,
                          terminal_style(stdout, STYLE_PLAIN));
        }
        out->blanks = 0;
        out->used += width_of(fitted);
    }
    free(fitted);
}

void line_buffer_put(line_buffer *out, text_style style, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *text = alloc_vformat(format, values);
    va_end(values);
    char *safe = escape(text);
    draw(out, style, safe, line_buffer_room(out), false);
    free(safe);
    free(text);
}

void line_buffer_wrap(line_buffer *out, const char *text, size_t max_lines)
{
    enum { INDENT = 2 };
    char *safe = escape(text);
    char *rest = safe;
    for (size_t lines = 1; lines < max_lines && width_of(rest) > line_buffer_room(out); lines++) {
        char *fitted = width_fit(rest, line_buffer_room(out));
        const char *blank = strrchr(fitted, ' ');
        if (blank != NULL) {
            rest[blank - fitted] = '\0';
            draw(out, STYLE_PLAIN, rest, line_buffer_room(out), false);
            rest += blank - fitted + 1;
        }
        free(fitted);
        if (blank == NULL && out->used <= INDENT) {
            break;
        }
        line_buffer_end_line(out);
        line_buffer_skip(out, INDENT);
    }
    draw(out, STYLE_PLAIN, rest, line_buffer_room(out), false);
    free(safe);
}

void line_buffer_skip(line_buffer *out, size_t width)
{
    width = size_min(width, line_buffer_room(out));
    out->blanks += width;
    out->used += width;
}

void line_buffer_cell(line_buffer *out, text_style style, char alignment, size_t width,
                      const char *text)
{
    char *safe = escape(text);
    width = size_min(width, line_buffer_room(out));
    const size_t end = out->used + width;
    if (alignment == 'r') {
        line_buffer_skip(out, width - size_min(width, width_of(safe)));
    }
    draw(out, style, safe, end - out->used, alignment == 'p');
    line_buffer_skip(out, end - out->used);
    free(safe);
}

void line_buffer_bar(line_buffer *out, text_style style, size_t width, uint64_t done,
                     uint64_t total)
{
    const double fraction = total == 0 ? 0 : (double)done / (double)total;
    line_buffer_put(out, style, "%s",
                    terminal_bar(fraction, size_min(width, line_buffer_room(out))).text);
}

void line_buffer_chart(line_buffer *out, text_style style, const uint64_t *values, size_t count)
{
    static const char *const blocks[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    static const char *const letters[] = {"_", ".", ":", "-", "=", "+", "*", "#"};
    uint64_t greatest = 1;
    for (size_t i = 0; i < count; i++) {
        greatest = size_max(greatest, values[i]);
    }
    const char *const *marks = terminal_shows_unicode() ? blocks : letters;
    buffer chart = {0};
    for (size_t i = 0; i < count; i++) {
        buffer_append_text(&chart,
                           marks[size_div_up(values[i] * (COUNT_OF(blocks) - 1), greatest)]);
    }
    if (chart.size > 0) {
        line_buffer_put(out, greatest > 1 ? style : STYLE_DIM, "%s", chart.data);
    }
    buffer_free(&chart);
}

void line_buffer_end_line(line_buffer *out)
{
    buffer_append_text(&out->text, "\n");
    out->line_count++;
    out->used = 0;
    out->blanks = 0;
}

void line_buffer_copy(line_buffer *out, const line_buffer *source, size_t first, size_t count)
{
    const char *line = line_buffer_text(source);
    for (size_t i = 0; i < size_min(source->line_count, first + count); i++) {
        const size_t length = strcspn(line, "\n");
        if (i >= first) {
            buffer_append(&out->text, line, length);
            line_buffer_end_line(out);
        }
        line += length + 1;
    }
}

const char *line_buffer_text(const line_buffer *out)
{
    if (out->text.failed) {
        alloc_fail();
    }
    return out->text.data != NULL ? out->text.data : "";
}

void line_buffer_print(line_buffer *out)
{
    fputs(line_buffer_text(out), stdout);
    buffer_free(&out->text);
    out->line_count = 0;
}

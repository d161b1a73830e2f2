#include "client/cli/ui/line_buffer.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/output.h"
#include "common/util/size.h"

static char *escape(const char *text)
{
    char *safe = output_escape(text);
    if (terminal_shows_unicode()) {
        return safe;
    }
    char *plain = output_allocated(malloc(4 * strlen(safe) + 1));
    char *end = plain;
    for (const char *at = safe; *at != '\0'; at++) {
        const unsigned char byte = (unsigned char)*at;
        end += snprintf(end, sizeof "\\xNN", byte < 0x80 ? "%c" : "\\x%02x", byte);
    }
    *end = '\0';
    free(safe);
    return plain;
}

size_t line_buffer_width(const char *text)
{
    char *safe = escape(text);
    const size_t width = terminal_width(safe);
    free(safe);
    return width;
}

static size_t room_of(const canvas *page)
{
    return page->columns - page->used;
}

static void draw(canvas *page, tint colour, const char *safe, size_t room, bool keeps_end)
{
    char *fitted = keeps_end ? terminal_fit_tail(safe, room) : terminal_fit(safe, room);
    if (fitted[0] != '\0') {
        const bool is_plain = colour == TINT_PLAIN;
        buffer_printf(&page->text, "%*s%s%s%s", (int)page->blanks, "",
                      is_plain ? "" : terminal_tint(stdout, colour), fitted,
                      is_plain ? "" : terminal_tint(stdout, TINT_PLAIN));
        page->blanks = 0;
        page->used += terminal_width(fitted);
    }
    free(fitted);
}

void line_buffer_put(canvas *page, tint colour, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *text = output_format(format, values);
    va_end(values);
    char *safe = escape(text);
    draw(page, colour, safe, room_of(page), false);
    free(safe);
    free(text);
}

void line_buffer_wrap(canvas *page, const char *text, size_t most_lines)
{
    enum { INDENT = 2 };
    char *safe = escape(text);
    char *rest = safe;
    for (size_t lines = 1; lines < most_lines && terminal_width(rest) > room_of(page); lines++) {
        char *fitted = terminal_fit(rest, room_of(page));
        const char *blank = strrchr(fitted, ' ');
        if (blank != NULL) {
            rest[blank - fitted] = '\0';
            draw(page, TINT_PLAIN, rest, room_of(page), false);
            rest += blank - fitted + 1;
        }
        free(fitted);
        if (blank == NULL && page->used <= INDENT) {
            break;
        }
        line_buffer_end_line(page);
        line_buffer_skip(page, INDENT);
    }
    draw(page, TINT_PLAIN, rest, room_of(page), false);
    free(safe);
}

void line_buffer_skip(canvas *page, size_t width)
{
    width = size_min(width, room_of(page));
    page->blanks += width;
    page->used += width;
}

void line_buffer_cell(canvas *page, tint colour, char alignment, size_t width, const char *text)
{
    char *safe = escape(text);
    width = size_min(width, room_of(page));
    const size_t end = page->used + width;
    if (alignment == 'r') {
        line_buffer_skip(page, width - size_min(width, terminal_width(safe)));
    }
    draw(page, colour, safe, end - page->used, alignment == 'p');
    line_buffer_skip(page, end - page->used);
    free(safe);
}

void line_buffer_bar(canvas *page, tint colour, size_t width, uint64_t done, uint64_t total)
{
    const double fraction = total == 0 ? 0 : (double)done / (double)total;
    line_buffer_put(page, colour, "%s",
                    terminal_bar(fraction, size_min(width, room_of(page))).text);
}

void line_buffer_chart(canvas *page, tint colour, const uint64_t *values, size_t count)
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
        line_buffer_put(page, greatest > 1 ? colour : TINT_DIM, "%s", chart.data);
    }
    buffer_free(&chart);
}

void line_buffer_end_line(canvas *page)
{
    buffer_append_text(&page->text, "\n");
    page->line_count++;
    page->used = 0;
    page->blanks = 0;
}

void line_buffer_copy(canvas *page, const canvas *source, size_t first, size_t count)
{
    const char *line = line_buffer_text(source);
    for (size_t i = 0; i < size_min(source->line_count, first + count); i++) {
        const size_t length = strcspn(line, "\n");
        if (i >= first) {
            buffer_append(&page->text, line, length);
            line_buffer_end_line(page);
        }
        line += length + 1;
    }
}

const char *line_buffer_text(const canvas *page)
{
    if (page->text.failed) {
        output_allocated(NULL);
    }
    return page->text.data != NULL ? page->text.data : "";
}

void line_buffer_print(canvas *page)
{
    fputs(line_buffer_text(page), stdout);
    buffer_free(&page->text);
    page->line_count = 0;
}

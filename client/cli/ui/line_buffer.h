/* Lines of coloured text that fit a width. All text is escaped on its way in. */
#ifndef CKPTD_CLI_UI_LINE_BUFFER_H
#define CKPTD_CLI_UI_LINE_BUFFER_H

#include <stdint.h>

#include "client/cli/ui/terminal.h"
#include "common/util/buffer.h"

#define LINE_BUFFER_UNBOUNDED (SIZE_MAX / 2)

/* Start from {.columns = N}. Unless the locale is of UTF-8, bytes past ASCII are spelled \xNN. */
typedef struct line_buffer {
    size_t columns;
    buffer text;
    size_t line_count;
    size_t used;   /* columns of the current line */
    size_t blanks; /* of those, the ones held back so that no line ends in them */
} line_buffer;

/* The columns that `text` takes. */
size_t line_buffer_width(const char *text);

/* The columns that are left on the current line. */
size_t line_buffer_room(const line_buffer *out);

/* Adds text. What does not fit on the line ends in an ellipsis. */
void line_buffer_put(line_buffer *out, text_style style, const char *format, ...) PRINTF_LIKE(3);

/* Adds text that goes on over up to `max_lines`, which break between words. */
void line_buffer_wrap(line_buffer *out, const char *text, size_t max_lines);

/* Adds exactly `width` columns, aligned 'l' or 'r'. With 'p', for a path, the end is kept. */
void line_buffer_cell(line_buffer *out, text_style style, char alignment, size_t width,
                      const char *text);

void line_buffer_skip(line_buffer *out, size_t width);

void line_buffer_bar(line_buffer *out, text_style style, size_t width, uint64_t done,
                     uint64_t total);

/* A column for each value, as high as its share of the greatest. */
void line_buffer_chart(line_buffer *out, text_style style, const uint64_t *values, size_t count);

void line_buffer_end_line(line_buffer *out);

/* Adds up to `count` lines of `source`, from its line `first`. */
void line_buffer_copy(line_buffer *out, const line_buffer *source, size_t first, size_t count);

/* The lines so far. */
const char *line_buffer_text(const line_buffer *out);

/* Prints the lines and frees them. */
void line_buffer_print(line_buffer *out);

#endif

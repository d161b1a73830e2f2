/* Lines of coloured text that fit a width. All text is escaped on its way in. */
#ifndef CKPTD_CLI_UI_LINE_BUFFER_H
#define CKPTD_CLI_UI_LINE_BUFFER_H

#include <stdint.h>

#include "client/cli/ui/terminal.h"
#include "common/util/buffer.h"

#define LINE_BUFFER_UNBOUNDED (SIZE_MAX / 2)

/* Start from {.columns = N}. Unless the locale is of UTF-8, bytes past ASCII are spelled \xNN. */
typedef struct canvas {
    size_t columns;
    buffer text;
    size_t line_count;
    size_t used;   /* columns of the current line */
    size_t blanks; /* of those, the ones held back so that no line ends in them */
} canvas;

/* The columns that `text` takes. */
size_t line_buffer_width(const char *text);

/* Adds text. What does not fit on the line ends in an ellipsis. */
void line_buffer_put(canvas *page, tint colour, const char *format, ...) PRINTF_LIKE(3);

/* Adds text that goes on over up to `most_lines`, which break between words. */
void line_buffer_wrap(canvas *page, const char *text, size_t most_lines);

/* Adds exactly `width` columns, aligned 'l' or 'r'. With 'p', for a path, the end is kept. */
void line_buffer_cell(canvas *page, tint colour, char alignment, size_t width, const char *text);

void line_buffer_skip(canvas *page, size_t width);

void line_buffer_bar(canvas *page, tint colour, size_t width, uint64_t done, uint64_t total);

/* A column for each value, as high as its share of the greatest. */
void line_buffer_chart(canvas *page, tint colour, const uint64_t *values, size_t count);

void line_buffer_end_line(canvas *page);

/* Adds up to `count` lines of `source`, from its line `first`. */
void line_buffer_copy(canvas *page, const canvas *source, size_t first, size_t count);

/* The lines so far. */
const char *line_buffer_text(const canvas *page);

/* Prints the lines and frees them. */
void line_buffer_print(canvas *page);

#endif

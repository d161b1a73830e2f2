/* What only a terminal gets: colour and bars. */
#ifndef CKPTD_CLI_UI_TERMINAL_H
#define CKPTD_CLI_UI_TERMINAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

typedef enum text_style {
    STYLE_PLAIN,
    STYLE_GOOD,
    STYLE_WARNING,
    STYLE_BAD,
    STYLE_BOLD,
    STYLE_DIM
} text_style;

/* Whether `stream` is a terminal that can redraw a line. */
bool terminal_is_live(FILE *stream);

/* The sequence that starts a style, or with STYLE_PLAIN ends it. It is "" unless `stream` is a live
 * terminal and $NO_COLOR is unset or empty. */
const char *terminal_style(FILE *stream, text_style style);

/* Prints `text`, escaped, in a style. */
void terminal_print(FILE *stream, text_style style, const char *text);

/* The terminal's width now; 80 if it has none. */
size_t terminal_columns(FILE *stream);

/* Whether the user's locale is installed, and is one of UTF-8. */
bool terminal_shows_unicode(void);

#define TERMINAL_MAX_BAR_COLUMNS 64

typedef struct bar_text {
    char text[3 * TERMINAL_MAX_BAR_COLUMNS + 1];
} bar_text;

/* A bar of `columns`, of blocks in a UTF-8 locale and else of '#' and '-'. It is full only from a
 * fraction of 1. */
bar_text terminal_bar(double fraction, size_t columns);

#endif

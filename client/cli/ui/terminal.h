/* What only a terminal gets: colour, bars, and text cut to its width. */
#ifndef CKPTD_CLI_UI_TERMINAL_H
#define CKPTD_CLI_UI_TERMINAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

typedef enum tint { TINT_PLAIN, TINT_GOOD, TINT_WARNING, TINT_BAD, TINT_BOLD, TINT_DIM } tint;

/* Whether `stream` is a terminal that can redraw a line. */
bool terminal_is_live(FILE *stream);

/* The sequence that starts a tint, or with TINT_PLAIN ends it. It is "" unless `stream` is a live
 * terminal and $NO_COLOR is unset or empty. */
const char *terminal_tint(FILE *stream, tint chosen);

/* Prints `text`, escaped, in a tint. */
void terminal_print(FILE *stream, tint chosen, const char *text);

/* The terminal's width now; 80 if it has none. */
size_t terminal_columns(FILE *stream);

/* How many columns `text` takes, which output_escape has been through. */
size_t terminal_width(const char *text);

/* A copy to free(): escaped, and if wider than `columns`, cut with "..." at its end or start. */
char *terminal_fit(const char *text, size_t columns);
char *terminal_fit_tail(const char *text, size_t columns);

/* Whether the locale is one of UTF-8. */
bool terminal_shows_unicode(void);

#define TERMINAL_MAX_BAR_COLUMNS 64

typedef struct bar_text {
    char text[3 * TERMINAL_MAX_BAR_COLUMNS + 1];
} bar_text;

/* A bar of `columns`, of blocks in a UTF-8 locale and else of '#' and '-'. It is full only from a
 * fraction of 1. */
bar_text terminal_bar(double fraction, size_t columns);

#endif

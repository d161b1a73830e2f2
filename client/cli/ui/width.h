/* How many columns text takes on a terminal, and cutting it to fit. */
#ifndef CKPTD_CLI_UI_WIDTH_H
#define CKPTD_CLI_UI_WIDTH_H

#include <stddef.h>

/* `text` has been escaped. */
size_t width_of(const char *text);

/* A copy to free(): escaped, and if wider than `columns`, cut with "..." at its end or start. */
char *width_fit(const char *text, size_t columns);
char *width_fit_tail(const char *text, size_t columns);

#endif

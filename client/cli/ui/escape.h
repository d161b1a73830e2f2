/* Making text safe to print. Names come from files and from other processes, so none reaches a
 * terminal as it is. What is unsafe is broken UTF-8, and what text_is_control says. The caller
 * frees each result. */
#ifndef CKPTD_CLI_UI_ESCAPE_H
#define CKPTD_CLI_UI_ESCAPE_H

#include <stdio.h>

/* Spells each unsafe byte as \xNN. */
char *escape_text(const char *text);

/* The same, and every byte past ASCII too. */
char *escape_ascii(const char *text);

/* As escape_text, with the backslash of each \xNN doubled, as a line of Prometheus text needs. */
char *escape_metric(const char *text);

/* For printed JSON: a control becomes \uNNNN, and a broken byte \ufffd. */
char *escape_json(const char *json);

/* Prints `text` as escape_text spells it. */
void escape_print(FILE *stream, const char *text);

#endif

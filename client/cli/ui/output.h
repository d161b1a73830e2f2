/* Printing. Names come from files and from other processes, so none reaches a terminal as it is.
 * Everything here exits if memory runs out, and so does cJSON after output_init. */
#ifndef CKPTD_CLI_UI_OUTPUT_H
#define CKPTD_CLI_UI_OUTPUT_H

#include <cJSON.h>
#include <stdarg.h>
#include <stdio.h>

#include "ckptd.h"
#include "client/cli/command.h"
#include "common/util/error.h"

void output_init(void);

/* Returns `pointer`, unless it is NULL. */
void *output_allocated(void *pointer);

/* A string to free(). */
__attribute__((format(printf, 1, 0))) char *output_format(const char *format, va_list values);

/* Reads the character that starts `text`, and returns its length: 0 if it is not UTF-8. */
size_t output_read_character(const char *text, uint32_t *point);

/* A copy to free(), with each byte of a control character or of broken UTF-8 spelled as \xNN. */
char *output_escape(const char *text);

/* Prints `text`, escaped. */
void output_text(FILE *stream, const char *text);

/* Prints "ckptctl: <message>" on standard error. */
void output_complain(const char *message);
void output_complain_of(const char *format, ...) PRINTF_LIKE(1);

/* The same, as the library's `warn` hook. */
void output_warning(void *user, const char *message);

/* Reports why a command could not do its work, also as JSON if that was asked for. */
exit_status output_failure(const arguments *given, const ckptd_error *error);

/* Adds an integer that is printed in full. `name` is NULL if `parent` is an array. */
void output_add_count(cJSON *parent, const char *name, uint64_t count);

/* Adds a number in full; NaN and infinities as strings. */
void output_add_double(cJSON *object, const char *name, double value);

/* Adds a tensor's "dtype" and "shape". */
void output_add_type(cJSON *object, const ckptd_entry *entry);

/* Adds "error": {"code", "message"}. */
void output_add_error(cJSON *object, ckptd_code code, const char *message);

/* Prints `object` as one line of valid UTF-8, and deletes it. */
void output_json(cJSON *object);

/* "s", unless `count` is 1. */
const char *output_plural(uint64_t count);

#endif

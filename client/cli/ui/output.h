/* What a command reports: its exit status, diagnostics on standard error, and JSON. All text is
 * escaped on its way out. */
#ifndef CKPTD_CLI_UI_OUTPUT_H
#define CKPTD_CLI_UI_OUTPUT_H

#include <cjson/cJSON.h>
#include <stdbool.h>
#include <stdio.h>

#include "common/util/error.h"

typedef enum exit_status { EXIT_OK = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 } exit_status;

/* Prints "ckptctl: <message>" on standard error. */
void output_diagnostic(const char *format, ...) PRINTF_LIKE(1);

/* The same, as the library's `warn` hook. */
void output_warning(void *user, const char *message);

/* Reports why a command could not do its work, and returns EXIT_FAILED. */
exit_status output_failure(bool as_json, const ckptd_error *error);

/* A reply with "ok", and with "error" unless `failure` is NULL or its code is CKPTD_OK. */
cJSON *output_outcome(const ckptd_error *failure);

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

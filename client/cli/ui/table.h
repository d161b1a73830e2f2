/* Columns of text, as wide as their contents. */
#ifndef CKPTD_CLI_UI_TABLE_H
#define CKPTD_CLI_UI_TABLE_H

#include <stdio.h>

#include "common/util/error.h"

#define TABLE_MAX_COLUMNS 16

/* Start from {.alignment = "lrr"}: a letter for each column, left or right. */
typedef struct table {
    const char *alignment;
    size_t widths[TABLE_MAX_COLUMNS];
    char **cells;
    size_t count;
    size_t capacity;
} table;

/* Adds the next cell, escaped. Rows fill from left to right. */
void table_add(table *rows, const char *format, ...) PRINTF_LIKE(2);

/* Adds a cell for each word. */
void table_add_words(table *rows, const char *words);

/* Prints the rows, of which the last must be full, and frees them. */
void table_print(table *rows, FILE *stream);

/* For rows that are not to be printed. */
void table_free(table *rows);

#endif

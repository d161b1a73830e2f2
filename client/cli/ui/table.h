/* Columns of text, as wide as their contents. */
#ifndef CKPTD_CLI_UI_TABLE_H
#define CKPTD_CLI_UI_TABLE_H

#include <stddef.h>

#include "common/util/error.h"

#define TABLE_MAX_COLUMNS 16

/* Start from {.alignment = "lrr"}: a letter for each column, left or right. */
typedef struct grid {
    const char *alignment;
    size_t widths[TABLE_MAX_COLUMNS];
    char **cells;
    size_t count;
    size_t capacity;
} grid;

/* Adds the next cell, escaped. Rows fill from left to right. */
void table_add(grid *rows, const char *format, ...) PRINTF_LIKE(2);

/* Adds a cell for each word. */
void table_add_words(grid *rows, const char *words);

/* Prints the rows and frees them. */
void table_print(grid *rows);

#endif

#include "client/cli/ui/table.h"

#include <assert.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/width.h"
#include "common/util/size.h"

/* A longer cell pushes its own row to the right, and no other. */
#define MAX_WIDTH 80

void table_add(table *rows, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *text = alloc_vformat(format, values);
    va_end(values);
    char *cell = escape_text(text);
    free(text);

    if (rows->count == rows->capacity) {
        rows->capacity = 2 * rows->capacity + 64;
        rows->cells = alloc_check(reallocarray(rows->cells, rows->capacity, sizeof cell));
    }
    const size_t column = rows->count % strlen(rows->alignment);
    assert(column < TABLE_MAX_COLUMNS);
    rows->widths[column] = size_max(rows->widths[column], size_min(width_of(cell), MAX_WIDTH));
    rows->cells[rows->count++] = cell;
}

void table_add_words(table *rows, const char *words)
{
    while (*words != '\0') {
        const size_t length = strcspn(words, " ");
        table_add(rows, "%.*s", (int)length, words);
        words += length + strspn(words + length, " ");
    }
}

void table_print(table *rows, FILE *stream)
{
    const size_t columns = strlen(rows->alignment);
    assert(rows->count % columns == 0);
    size_t blanks = 0; /* held back, so that no line ends in them */
    for (size_t i = 0; i < rows->count; i++) {
        const size_t column = i % columns;
        const size_t width = width_of(rows->cells[i]);
        const size_t padding = rows->widths[column] - size_min(width, rows->widths[column]);
        const bool right = rows->alignment[column] == 'r';
        blanks += right ? padding : 0;
        if (width > 0) {
            fprintf(stream, "%*s%s", (int)blanks, "", rows->cells[i]);
            blanks = 0;
        }
        blanks += (right ? 0 : padding) + 2;
        if (column == columns - 1) {
            fputc('\n', stream);
            blanks = 0;
        }
    }
    table_free(rows);
}

void table_free(table *rows)
{
    for (size_t i = 0; i < rows->count; i++) {
        free(rows->cells[i]);
    }
    free(rows->cells);
    *rows = (table){.alignment = rows->alignment};
}

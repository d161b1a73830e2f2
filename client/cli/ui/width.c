#include "client/cli/ui/width.h"

#include <locale.h>
#include <stdlib.h>
#include <wchar.h>

#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"
#include "common/util/size.h"
#include "common/util/text.h"

#define ELLIPSIS "..."
#define ELLIPSIS_COLUMNS (sizeof ELLIPSIS - 1)

/* Steps over one character, and returns its width. Where the C library does not know it, the
 * answer is the widest that it can be, so that a line never wraps. */
static size_t take_character(const char **text)
{
    static locale_t unicode;
    uint32_t code_point = 0;
    const size_t length = text_decode(*text, &code_point);
    *text += size_max(length, 1);
    if (length <= 1) {
        return 1;
    }
    if (unicode == (locale_t)0) {
        unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    }
    const locale_t before = uselocale(unicode);
    const int width = wcwidth((wchar_t)code_point);
    uselocale(before);
    return width >= 0 ? (size_t)width : 2;
}

size_t width_of(const char *text)
{
    size_t width = 0;
    while (*text != '\0') {
        width += take_character(&text);
    }
    return width;
}

char *width_fit(const char *text, size_t columns)
{
    char *escaped = escape_text(text);
    if (width_of(escaped) <= columns) {
        return escaped;
    }
    const size_t dots = size_min(columns, ELLIPSIS_COLUMNS);
    const char *end = escaped;
    const char *next = escaped;
    for (size_t used = dots; used <= columns; used += take_character(&next)) {
        end = next;
    }
    buffer fitted = {0};
    buffer_append(&fitted, escaped, (size_t)(end - escaped));
    buffer_append(&fitted, ELLIPSIS, dots);
    free(escaped);
    return alloc_text(&fitted);
}

char *width_fit_tail(const char *text, size_t columns)
{
    char *escaped = escape_text(text);
    size_t width = width_of(escaped);
    if (width <= columns) {
        return escaped;
    }
    const size_t dots = size_min(columns, ELLIPSIS_COLUMNS);
    const char *start = escaped;
    while (dots + width > columns) {
        width -= take_character(&start);
    }
    buffer fitted = {0};
    buffer_append(&fitted, ELLIPSIS, dots);
    buffer_append_text(&fitted, start);
    free(escaped);
    return alloc_text(&fitted);
}

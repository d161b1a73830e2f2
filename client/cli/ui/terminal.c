#include "client/cli/ui/terminal.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <wchar.h>

#include "client/cli/ui/output.h"
#include "common/util/size.h"

#define ELLIPSIS "..."
#define ELLIPSIS_COLUMNS (sizeof ELLIPSIS - 1)

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value != NULL && value[0] != '\0' ? value : NULL;
}

bool terminal_is_live(FILE *stream)
{
    const char *kind = variable("TERM");
    return kind != NULL && strcmp(kind, "dumb") != 0 && isatty(fileno(stream));
}

const char *terminal_tint(FILE *stream, tint chosen)
{
    static const char *const sequences[] = {
        [TINT_PLAIN] = "\033[0m", [TINT_GOOD] = "\033[32m", [TINT_WARNING] = "\033[33m",
        [TINT_BAD] = "\033[31m",  [TINT_BOLD] = "\033[1m",  [TINT_DIM] = "\033[2m"};
    return variable("NO_COLOR") == NULL && terminal_is_live(stream) ? sequences[chosen] : "";
}

void terminal_print(FILE *stream, tint chosen, const char *text)
{
    fputs(terminal_tint(stream, chosen), stream);
    output_text(stream, text);
    fputs(terminal_tint(stream, TINT_PLAIN), stream);
}

size_t terminal_columns(FILE *stream)
{
    struct winsize size;
    return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

/* Steps over one character, and returns its width. Where the C library does not know it, the
 * answer is the widest that it can be, so that a line never wraps. */
static size_t take_character(const char **text)
{
    static locale_t unicode;
    uint32_t point = 0;
    *text += size_max(output_read_character(*text, &point), 1);
    if (point < 0x80) {
        return 1;
    }
    if (unicode == (locale_t)0) {
        unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    }
    const locale_t before = uselocale(unicode);
    const int width = wcwidth((wchar_t)point);
    uselocale(before);
    return width >= 0 ? (size_t)width : 2;
}

size_t terminal_width(const char *text)
{
    size_t width = 0;
    while (*text != '\0') {
        width += take_character(&text);
    }
    return width;
}

static char *fit(const char *text, size_t columns, bool keeps_tail)
{
    char *escaped = output_escape(text);
    const size_t width = terminal_width(escaped);
    if (width <= columns) {
        return escaped;
    }
    const size_t dots = size_min(columns, ELLIPSIS_COLUMNS);
    const size_t room = columns - dots;
    const char *cut = escaped;
    for (size_t passed = 0; *cut != '\0';) {
        const char *next = cut;
        const size_t reached = passed + take_character(&next);
        if (keeps_tail ? width - passed <= room : reached > room) {
            break;
        }
        passed = reached;
        cut = next;
    }
    const size_t size_bytes = strlen(escaped) + sizeof ELLIPSIS;
    char *fitted = output_allocated(malloc(size_bytes));
    if (keeps_tail) {
        snprintf(fitted, size_bytes, "%.*s%s", (int)dots, ELLIPSIS, cut);
    } else {
        snprintf(fitted, size_bytes, "%.*s%.*s", (int)(cut - escaped), escaped, (int)dots,
                 ELLIPSIS);
    }
    free(escaped);
    return fitted;
}

char *terminal_fit(const char *text, size_t columns)
{
    return fit(text, columns, false);
}

char *terminal_fit_tail(const char *text, size_t columns)
{
    return fit(text, columns, true);
}

bool terminal_shows_unicode(void)
{
    static const char *const names[] = {"LC_ALL", "LC_CTYPE", "LANG"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *value = variable(names[i]);
        if (value != NULL) {
            return strcasestr(value, "utf-8") != NULL || strcasestr(value, "utf8") != NULL;
        }
    }
    return false;
}

bar_text terminal_bar(double fraction, size_t columns)
{
    const bool is_unicode = terminal_shows_unicode();
    const char *full = is_unicode ? "\u2588" : "#";
    const char *empty = is_unicode ? "\u2591" : "-";
    columns = size_min(columns, TERMINAL_MAX_BAR_COLUMNS);
    bar_text bar = {""};
    char *end = bar.text;
    for (size_t i = 0; i < columns; i++) {
        end = stpcpy(end, (double)(i + 1) <= fraction * (double)columns ? full : empty);
    }
    return bar;
}

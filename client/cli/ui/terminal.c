#include "client/cli/ui/terminal.h"

#include <langinfo.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "client/cli/ui/escape.h"
#include "common/util/size.h"

static const char *getenv_nonempty(const char *name)
{
    const char *value = getenv(name);
    return value != NULL && value[0] != '\0' ? value : NULL;
}

bool terminal_is_live(FILE *stream)
{
    const char *kind = getenv_nonempty("TERM");
    return kind != NULL && strcmp(kind, "dumb") != 0 && isatty(fileno(stream));
}

const char *terminal_style(FILE *stream, text_style style)
{
    static const char *const sequences[] = {
        [STYLE_PLAIN] = "\033[0m", [STYLE_GOOD] = "\033[32m", [STYLE_WARNING] = "\033[33m",
        [STYLE_BAD] = "\033[31m",  [STYLE_BOLD] = "\033[1m",  [STYLE_DIM] = "\033[2m"};
    return getenv_nonempty("NO_COLOR") == NULL && terminal_is_live(stream) ? sequences[style] : "";
}

void terminal_print(FILE *stream, text_style style, const char *text)
{
    fputs(terminal_style(stream, style), stream);
    escape_print(stream, text);
    fputs(terminal_style(stream, STYLE_PLAIN), stream);
}

size_t terminal_columns(FILE *stream)
{
    struct winsize size;
    return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

/* The process's own locale stays "C", so that nothing else follows the user's. */
bool terminal_shows_unicode(void)
{
    static bool is_known;
    static bool is_utf8;
    if (!is_known) {
        const locale_t user = newlocale(LC_CTYPE_MASK, "", (locale_t)0);
        if (user != (locale_t)0) {
            is_utf8 = strcmp(nl_langinfo_l(CODESET, user), "UTF-8") == 0;
            freelocale(user);
        }
        is_known = true;
    }
    return is_utf8;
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

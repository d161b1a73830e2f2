#include "proto/base/text.h"

#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "proto/base/size.h"

/* The length of the valid sequence that starts at `bytes`, or 0. */
static size_t sequence_length(const unsigned char *bytes, size_t available)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char lead = bytes[0];
    if (lead < 0x80) {
        return 1;
    }
    const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
    if (lead < 0xc0 || lead > 0xf4 || length > available) {
        return 0;
    }
    uint32_t point = lead & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return 0;
        }
        point = point << 6 | (bytes[i] & 0x3fU);
    }
    const bool surrogate = point >= 0xd800 && point <= 0xdfff;
    return point < smallest[length] || point > 0x10ffff || surrogate ? 0 : length;
}

bool text_is_utf8(const char *text, size_t length)
{
    for (size_t at = 0; at < length;) {
        const size_t step = sequence_length((const unsigned char *)text + at, length - at);
        if (step == 0) {
            return false;
        }
        at += step;
    }
    return true;
}

void text_repair_utf8(char *text)
{
    const size_t length = strlen(text);
    for (size_t at = 0; at < length;) {
        const size_t step = sequence_length((const unsigned char *)text + at, length - at);
        if (step == 0) {
            text[at++] = '?';
        }
        at += step;
    }
}

short_text text_size(uint64_t size_bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    short_text out;
    if (size_bytes < KIB) {
        (void)snprintf(out.text, sizeof out.text, "%u B", (unsigned)size_bytes);
        return out;
    }
    size_t unit = 0;
    double value = (double)size_bytes / 1024;
    for (; value >= 1023.95; unit++) {
        value /= 1024;
    }
    const unsigned tenths = (unsigned)(value * 10 + 0.5);
    (void)snprintf(out.text, sizeof out.text, "%u.%u %s", tenths / 10, tenths % 10, units[unit]);
    return out;
}

static locale_t plain_locale;

static void make_plain_locale(void)
{
    plain_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

/* Switches this thread to the C locale, and returns the one to put back. */
static locale_t enter_plain_locale(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_plain_locale);
    return uselocale(plain_locale);
}

short_text text_double(double value)
{
    short_text out = {"nan"};
    if (isnan(value)) {
        return out;
    }
    const locale_t before = enter_plain_locale();
    for (int digits = 15; digits <= 17; digits++) {
        (void)snprintf(out.text, sizeof out.text, "%.*g", digits, value);
        if (strtod(out.text, NULL) == value) {
            break;
        }
    }
    uselocale(before);
    return out;
}

/* Reads a number and returns what follows it, or NULL. */
static const char *parse_number(const char *text, double *value)
{
    char *end = NULL;
    const locale_t before = enter_plain_locale();
    *value = strtod(text, &end);
    uselocale(before);
    return end == text ? NULL : end;
}

bool text_parse_double(const char *text, double *value)
{
    const char *end = parse_number(text, value);
    return end != NULL && *end == '\0';
}

const char *text_parse_count(const char *text, uint64_t *value)
{
    const char *at = text;
    for (*value = 0; *at >= '0' && *at <= '9'; at++) {
        *value = *value * 10 + (uint64_t)(*at - '0');
        if (*value >= COUNT_LIMIT) {
            return NULL;
        }
    }
    return at == text ? NULL : at;
}

typedef struct unit {
    const char *spellings; /* each between spaces */
    double factor;
} unit;

static bool parse_with_unit(const char *text, const unit *units, size_t count, uint64_t *result)
{
    static const char blanks[] = " \t\r\n";
    double value = 0;
    text += strspn(text, blanks);
    const char *rest = parse_number(text, &value);
    if (rest == NULL || strspn(text, "0123456789.") != (size_t)(rest - text)) {
        return false;
    }
    rest += strspn(rest, blanks);
    const size_t length = strcspn(rest, blanks);
    char word[16];
    if (length + 3 > sizeof word || rest[length + strspn(rest + length, blanks)] != '\0') {
        return false;
    }
    (void)snprintf(word, sizeof word, " %.*s ", (int)length, rest);
    for (size_t i = 0; i < count; i++) {
        if (strcasestr(units[i].spellings, word) != NULL) {
            const double scaled = value * units[i].factor;
            *result = scaled < (double)COUNT_LIMIT ? (uint64_t)scaled : 0;
            return scaled < (double)COUNT_LIMIT;
        }
    }
    return false;
}

bool text_parse_size(const char *text, uint64_t whole, uint64_t *size_bytes)
{
    const unit units[] = {
        {"  b byte bytes ", 1},    {" k kb ki kib ", 0x1p10}, {" m mb mi mib ", 0x1p20},
        {" g gb gi gib ", 0x1p30}, {" t tb ti tib ", 0x1p40}, {" % ", (double)whole / 100},
    };
    return parse_with_unit(text, units, COUNT_OF(units), size_bytes);
}

bool text_parse_duration(const char *text, uint64_t *duration_ms)
{
    static const unit units[] = {
        {" ms ", 1},
        {"  s sec secs second seconds ", 1e3},
        {" m min mins minute minutes ", 60e3},
        {" h hr hrs hour hours ", 3600e3},
        {" d day days ", 86400e3},
    };
    return parse_with_unit(text, units, COUNT_OF(units), duration_ms);
}
